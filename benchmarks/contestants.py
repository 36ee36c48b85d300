"""The router and its peers, each over enough copies of one weight to keep them all cold."""

import copy
import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router.tuning import timer

COLD_BYTES = 384 << 20  # as in limits.c; the tuner's 160 MiB stay partly in a large Xeon's L3
_DENSE = ("f32", "f16", "bf16")
_COLD_ROWS = 16  # with more, ONNX Runtime gets fewer copies, as it keeps the output of each
_GAUSSIAN_CREST = 6  # the largest magnitude over the root mean square, at most
T = TypeVar("T")


def cold_copies(make: Callable[[], T], nbytes: int) -> Iterator[T]:
    """Copies in turn, of `COLD_BYTES` together. A benchmark may lower that for a small cache."""
    return timer.cold_copies(make, nbytes, COLD_BYTES)


class Contestant(NamedTuple):
    """`bind(x)` gives a call that does `products(M)` products, and returns one's result.

    That result must be within `error`, in relative norm, of `x @ weight.T`. If it `rounds_x`, that
    holds for a Gaussian `x`, and the error may grow with the outliers of another.
    """

    bind: Callable[[torch.Tensor], Callable[[], torch.Tensor]]
    weight: torch.Tensor
    nbytes: int
    error: float = 0.01
    products: Callable[[int], int] = lambda _: 1
    rounds_x: bool = False

    def checked(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """`bind(x)`, once it has given the right result."""
        call, expected = self.bind(x), x @ self.weight.T
        crest = float(x.abs().max() / x.square().mean().sqrt()) if self.rounds_x else 0
        allowed = self.error * max(1, crest / _GAUSSIAN_CREST)
        if not (error := (call().float() - expected).norm() / expected.norm()) < allowed:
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


def _int4(weight: torch.Tensor, group: int | None = None) -> gr.QTensor:
    return gr.quantize(weight.bfloat16(), "int4", group_size=group or group_size(weight.shape[1]))


def routed(
    weight: torch.Tensor,
    format: str,
    *,
    pack: bool = True,
    act_quant: str | None = None,
    group: int | None = None,
) -> Contestant:
    """`gr.route`, untuned, with bf16 activations unless the weight is f16 or f32."""
    dtype = {"f32": torch.float32, "f16": torch.float16}.get(format, torch.bfloat16)
    held: torch.Tensor | gr.QTensor = weight.to(dtype)
    if format not in _DENSE:
        held = _int4(weight, group) if format == "int4" else gr.quantize(weight.bfloat16(), format)
    plain = held
    ring = cold_copies(
        lambda: gr.pack(plain, act_quant=act_quant) if pack else copy.deepcopy(plain), held.nbytes
    )

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.to(dtype)
        return lambda: gr.route(x, next(ring), act_quant=act_quant)

    values = held.dequantize() if isinstance(held, gr.QTensor) else held.float()
    return Contestant(
        bind, values, held.nbytes, 0.02 if act_quant else 0.005, rounds_x=bool(act_quant)
    )


OURS: dict[str, Maker] = {
    **{f"plain {name}": functools.partial(routed, format=name, pack=False) for name in _DENSE},
    "packed bf16": functools.partial(routed, format="bf16"),
    **{n: functools.partial(routed, format=n) for n in ("int8", "fp8", "int4", "mxfp4", "nvfp4")},
    "int4-a8": functools.partial(routed, format="int4", act_quant="int8"),
    "int8-a8": functools.partial(routed, format="int8", act_quant="int8"),
    "packed f32": functools.partial(routed, format="f32"),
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
    library: Any = importlib.import_module("bitsandbytes.nn")

    def make() -> Any:
        layer = library.LinearNF4(k, n, False, torch.bfloat16, False, device="meta")
        layer.weight = copy.deepcopy(held)
        return layer.eval()

    (n, k), values = weight.shape, gr.quantize(weight, "nf4")
    held = library.Params4bit(weight, compress_statistics=False, quant_type="nf4").to("cpu")
    layers = [make() for _ in range(-(-COLD_BYTES // values.nbytes))]
    for layer in layers:  # the first call repacks
        layer(torch.zeros(1, k, dtype=torch.bfloat16))
    ring = itertools.cycle(layers)

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        x = x.bfloat16()
        return lambda: next(ring)(x)

    return Contestant(bind, values.dequantize(), values.nbytes)


def torch_int8(weight: torch.Tensor) -> Contestant:
    """`torch._int_mm` on our codes, with the rounding of `x` and the scaling around it."""
    q = gr.quantize(weight, "int8")
    scales = q.parts["scales"].float().T
    ring = cold_copies(lambda: q.parts["codes"].clone().T, q.nbytes)

    def multiply(x: torch.Tensor) -> torch.Tensor:
        x_scales = x.abs().amax(1, keepdim=True) / 127
        sums = torch._int_mm((x / x_scales).round_().to(torch.int8), next(ring))
        return sums.float().mul_(x_scales).mul_(scales)

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        return functools.partial(multiply, x)

    return Contestant(bind, q.dequantize(), q.nbytes, 0.02, rounds_x=True)


def onnx_session(model: bytes | str) -> Any:
    """An ONNX Runtime session on as many threads as torch uses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it would slow the next
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _onnx(
    op: str, parts: list[torch.Tensor], values: torch.Tensor, error: float, **attributes: Any
) -> Contestant:
    """An operator on `x` and a weight's parts. One session runs every copy, in one call."""
    from onnx import TensorProto, helper, numpy_helper

    nbytes = sum(part.nbytes for part in parts)

    def copies(m: int) -> int:
        return -(-COLD_BYTES * _COLD_ROWS // (nbytes * max(m, _COLD_ROWS)))

    @functools.lru_cache(1)
    def session(count: int) -> Any:
        tensors, nodes = [], []
        for i in range(count):
            # Each copy is rolled by its own amount, or the optimiser might merge them.
            names = [f"part{j}of{i}" for j in range(len(parts))]
            for name, part in zip(names, [parts[0].roll(i), *parts[1:]], strict=True):
                tensors.append(numpy_helper.from_array(part.contiguous().numpy(), name))
            nodes.append(helper.make_node(op, ["x", *names], [f"y{i}"], **attributes))
        ys = [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None) for i in range(count)]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", values.shape[1]])
        sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "products", [x], ys, tensors)
        model = helper.make_model(graph, opset_imports=sets, ir_version=10)
        return onnx_session(model.SerializeToString())

    def bind(x: torch.Tensor) -> Callable[[], torch.Tensor]:
        feed, run = {"x": x.float().numpy()}, session(copies(len(x))).run
        return lambda: torch.from_numpy(run(None, feed)[0])

    return Contestant(bind, values, nbytes, error, copies)


def onnx_f32(weight: torch.Tensor) -> Contestant:
    """ONNX Runtime's MatMul, which packs the weight when it loads it."""
    return _onnx("MatMul", [weight.T], weight, 0.005)


def onnx_int8(weight: torch.Tensor) -> Contestant:
    """What `quantize_dynamic` gives. It has one scale for all of `x`, and AVX2's sums saturate."""
    q = gr.quantize(weight, "int8")
    parts = [q.parts["codes"].T, q.parts["scales"].float().flatten()]
    made = _onnx("DynamicQuantizeMatMul", parts, q.dequantize(), 0.15, domain="com.microsoft")
    return made._replace(rounds_x=True)


def onnx_int4(weight: torch.Tensor, *, int8: bool) -> Contestant:
    """ONNX Runtime's MatMulNBits."""
    (n, k), group = weight.shape, group_size(weight.shape[1])
    q = _int4(weight)
    parts = [q.parts["codes"].view(n, k // group, -1), q.parts["scales"].float().flatten()]
    sizes = {"N": n, "K": k, "bits": 4, "block_size": group, "accuracy_level": 4 if int8 else 1}
    made = _onnx("MatMulNBits", parts, q.dequantize(), 0.02, domain="com.microsoft", **sizes)
    return made._replace(rounds_x=int8)


class Ggml:
    """llama.cpp's CPU products, from a folder that holds its shared libraries."""

    _TYPES = (("q4_0", 2), ("q8_0", 8), ("q4_k", 12), ("q6_k", 14), ("nvfp4", 40))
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
        blocks = torch.empty(2 * n * k, dtype=torch.uint8)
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
