"""The router and its peers, each over enough copies of one weight to keep them all cold."""

import copy
import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router.tuning import timer

COLD_BYTES = 384 << 20  # as in limits.c; the tuner's 160 MiB stay partly in a large Xeon's L3
cold_copies = functools.partial(timer.cold_copies, total=COLD_BYTES)
_DENSE = ("f32", "f16", "bf16")


class Contestant(NamedTuple):
    """`bind(x)` gives a call that does `products` products, and returns one's result.

    That result must be within `error`, in relative norm, of `x @ weight.T`.
    """

    bind: Callable[[torch.Tensor], Callable[[], torch.Tensor]]
    weight: torch.Tensor
    nbytes: int
    error: float = 0.01
    products: int = 1

    def checked(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """`bind(x)`, once it has given the right result."""
        call, expected = self.bind(x), x @ self.weight.T
        if not (error := (call().float() - expected).norm() / expected.norm()) < self.error:
            sizes = f"M={len(x)}, N={len(self.weight)}, K={x.shape[1]}"
            raise SystemExit(f"{self.bind.__qualname__} is wrong by {error:.3g} at {sizes}")
        return call


Maker = Callable[[torch.Tensor], Contestant]
_generator = torch.Generator().manual_seed(0)


def gaussian(rows: int, columns: int) -> torch.Tensor:
    """Values that bf16 holds exactly, as float32."""
    return torch.randn(rows, columns, generator=_generator).bfloat16().float()


def group_size(k: int) -> int:
    """128, or 64 where that does not divide K, which torch's INT4 kernel requires."""
    return 64 if k % 128 else 128


def _int4(weight: torch.Tensor) -> gr.QTensor:
    return gr.quantize(weight.bfloat16(), "int4", group_size=group_size(weight.shape[1]))


def routed(
    weight: torch.Tensor, format: str, *, pack: bool = True, act_quant: str | None = None
) -> Contestant:
    """`gr.route`, untuned, with bf16 activations unless the weight is f16 or f32."""
    dtype = {"f32": torch.float32, "f16": torch.float16}.get(format, torch.bfloat16)
    held: torch.Tensor | gr.QTensor = weight.to(dtype)
    if format not in _DENSE:
        held = _int4(weight) if format == "int4" else gr.quantize(weight.bfloat16(), format)
    plain = held
    ring = cold_copies(
        lambda: gr.pack(plain, act_quant=act_quant) if pack else copy.deepcopy(plain), held.nbytes
    )

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.to(dtype)
        return lambda: gr.route(x, next(ring), act_quant=act_quant)

    values = held.dequantize() if isinstance(held, gr.QTensor) else held.float()
    return Contestant(bind, values, held.nbytes, 0.02 if act_quant else 0.005)


OURS: dict[str, Maker] = {
    **{f"plain {name}": functools.partial(routed, format=name, pack=False) for name in _DENSE},
    "packed bf16": functools.partial(routed, format="bf16"),
    **{n: functools.partial(routed, format=n) for n in ("int8", "fp8", "int4", "mxfp4", "nvfp4")},
    "int4-a8": functools.partial(routed, format="int4", act_quant="int8"),
}


def linear(weight: torch.Tensor, dtype: torch.dtype) -> Contestant:
    """`F.linear`."""
    held = weight.to(dtype)
    ring = cold_copies(held.clone, held.nbytes)

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.to(dtype)
        return lambda: F.linear(x, next(ring))

    return Contestant(bind, weight, held.nbytes)


def torch_int4(weight: torch.Tensor) -> Contestant:
    """torch's own INT4 kernel, on the same codes and scales as ours."""
    q, group = _int4(weight), group_size(weight.shape[1])
    codes, scales = q.parts["codes"], q.parts["scales"].T
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    with_offsets = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    ring = cold_copies(lambda: (packed.clone(), group, with_offsets.clone()), q.nbytes)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu.default

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.bfloat16()
        return lambda: multiply(x, *next(ring))

    return Contestant(bind, q.dequantize(), q.nbytes)


def bitsandbytes_nf4(weight: torch.Tensor) -> Contestant:
    """bitsandbytes' layer for inference, which repacks its weight on the CPUs that gain by it."""
    import bitsandbytes

    def make() -> Any:
        layer: Any = bitsandbytes.nn.LinearNF4
        layer = layer(k, n, False, torch.bfloat16, compress_statistics=False, device="meta")
        layer.weight = copy.deepcopy(held)
        return layer.eval()

    (n, k), values = weight.shape, gr.quantize(weight, "nf4")
    held = bitsandbytes.nn.Params4bit(weight, compress_statistics=False, quant_type="nf4").to("cpu")
    layers = [make() for _ in range(-(-COLD_BYTES // values.nbytes))]
    for layer in layers:  # the first call repacks
        layer(torch.zeros(1, k, dtype=torch.bfloat16))
    ring = itertools.cycle(layers)

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.bfloat16()
        return lambda: next(ring)(x)

    return Contestant(bind, values.dequantize(), values.nbytes)


def onnx_int4(weight: torch.Tensor, *, int8: bool) -> Contestant:
    """ONNX Runtime's MatMulNBits. One session holds every copy, so they share its threads."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    (n, k), q = weight.shape, _int4(weight)
    group, count = group_size(k), -(-COLD_BYTES // q.nbytes)
    codes, scales = q.parts["codes"].view(n, k // group, -1), q.parts["scales"].float().flatten()
    tensors, nodes = [], []
    for i in range(count):
        # Each copy is rolled by its own amount, or the optimiser might merge them.
        tensors.append(numpy_helper.from_array(codes.roll(i, 0).numpy(), f"codes{i}"))
        tensors.append(numpy_helper.from_array(scales.numpy(), f"scales{i}"))
        nodes.append(
            helper.make_node(
                "MatMulNBits",
                ["x", f"codes{i}", f"scales{i}"],
                [f"y{i}"],
                domain="com.microsoft",
                N=n,
                K=k,
                bits=4,
                block_size=group,
                accuracy_level=4 if int8 else 1,
            )
        )
    values = [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None) for i in range(count)]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", k])]
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", inputs, values, tensors)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or it would slow the next
    model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        feed = {"x": x.float().numpy()}
        return lambda: torch.from_numpy(session.run(None, feed)[0])

    return Contestant(bind, q.dequantize(), q.nbytes, 0.02, count)


class Ggml:
    """llama.cpp's CPU products, from a folder that holds its shared libraries."""

    _TYPES = (("q4_0", 2), ("q4_k", 12), ("q6_k", 14), ("nvfp4", 40))
    _F32 = 0
    _NODES = 4  # room in a graph, which holds one product and its operands
    _LAYOUTS: ClassVar = {  # the function that gives each one's kind of buffer
        "plain": "ggml_backend_cpu_buffer_type",
        "repacked": "_Z35ggml_backend_cpu_repack_buffer_typev",
        "AMX": "_Z28ggml_backend_amx_buffer_typev",
    }

    class _Arena(ctypes.Structure):
        _fields_ = (
            ("size", ctypes.c_size_t),
            ("memory", ctypes.c_void_p),
            ("no_alloc", ctypes.c_bool),
        )

    def __init__(self, folder: Path) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._silence = ctypes.CFUNCTYPE(None)(lambda: None)
        self._call("ggml_log_set", ctypes.cast(self._silence, ctypes.c_void_p).value, None)
        self._backend = self._call("ggml_backend_cpu_init")
        self._call("ggml_backend_cpu_set_n_threads", self._backend, torch.get_num_threads())
        self.layouts = [name for name, f in self._LAYOUTS.items() if hasattr(self._library, f)]
        self._buffers: dict[str, list[int]] = {name: [] for name in self.layouts}

    def _call(self, name: str, *arguments: Any) -> Any:
        """Every argument that these functions take fits an integer register, but for the arena."""
        function = self._library[name]
        function.restype = ctypes.c_void_p
        return function(
            *[a if isinstance(a, self._Arena) else ctypes.c_void_p(a) for a in arguments]
        )

    def _context(self, products: int) -> int:
        """An arena for that many tensors, each with a graph. ggml crashes when one runs out."""
        each = self._call("ggml_tensor_overhead")
        each += self._call("ggml_graph_overhead_custom", self._NODES, False)
        return int(self._call("ggml_init", self._Arena((products + 1) * each, None, True)))

    def _place(self, context: int, layout: str, owner: str) -> None:
        kind = self._call(self._LAYOUTS[layout])
        self._buffers[owner].append(
            self._call("ggml_backend_alloc_ctx_tensors_from_buft", context, kind)
        )

    def contestant(self, weight: torch.Tensor, name: str, layout: str = "plain") -> Contestant:
        """Quantized by ggml itself, in one of its `layouts`. The last one in that is freed."""
        while self._buffers[layout]:
            self._call("ggml_backend_buffer_free", self._buffers[layout].pop())
        (n, k), kind = weight.shape, dict(self._TYPES)[name]
        blocks = torch.empty(n * k, dtype=torch.uint8)
        size = self._call(
            "ggml_quantize_chunk", kind, weight.data_ptr(), blocks.data_ptr(), 0, n, k, None
        )
        count = -(-COLD_BYTES // size)
        context = self._context(count)
        copies = [self._call("ggml_new_tensor_2d", context, kind, k, n) for _ in range(count)]
        self._place(context, layout, layout)
        for tensor in copies:
            self._call("ggml_backend_tensor_set", tensor, blocks.data_ptr(), 0, size)
        compute = self._library.ggml_backend_graph_compute
        compute.argtypes = (ctypes.c_void_p, ctypes.c_void_p)

        def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
            x, context = x.float(), self._context(count)
            rows, jobs = self._call("ggml_new_tensor_2d", context, self._F32, k, len(x)), []
            for tensor in copies:
                product, graph = (
                    self._call("ggml_mul_mat", context, tensor, rows),
                    self._call("ggml_new_graph_custom", context, self._NODES, False),
                )
                self._call("ggml_build_forward_expand", graph, product)
                jobs.append((graph, product))
            self._place(context, "plain", layout)
            self._call("ggml_backend_tensor_set", rows, x.data_ptr(), 0, x.nbytes)
            array = ctypes.c_float * (len(x) * n)
            outputs = [
                array.from_address(self._call("ggml_get_data", product)) for _, product in jobs
            ]
            views = [torch.frombuffer(y, dtype=torch.float32).view(-1, n).zero_() for y in outputs]
            ring = itertools.cycle(zip(jobs, views, strict=True))

            def call() -> torch.Tensor:
                (graph, _), y = next(ring)
                compute(self._backend, graph)
                return y

            return call

        return Contestant(bind, weight, size, error=0.15)  # which includes its quantization
