"""The marlin backend's layouts against vLLM's packers, and its binding over a double of the ops."""

import functools
import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.quantization.utils import (
    machete_utils,
    marlin_utils,
    marlin_utils_fp4,
    marlin_utils_fp8,
    marlin_utils_test,
)
from vllm.scalar_type import scalar_types

import gemm_router as gr
from gemm_router.testing import Case, all_cases, run_case
from gemm_router_marlin.layouts import MACHETE, MARLIN
from marlin_double import UNITS, OnCpu, fields, play
from oracle import close, expected

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("marlin_ops")]

E4M3 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
WEIGHTS = {
    "int4": ("int4", {}),
    "int4-32-zeros": ("int4", {"group_size": 32, "symmetric": False}),
    "int4-rows": ("int4", {"group_size": -1}),
    "int4-rows-zeros": ("int4", {"group_size": -1, "symmetric": False}),
    "int8": ("int8", {}),
    "int8-64": ("int8", {"group_size": 64}),
    "fp8": ("fp8", {}),
    "fp8-tensor": ("fp8", {"per": "tensor"}),
    "fp8_block": ("fp8_block", {}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp8": ("mxfp8", {}),
}
PAIRS = [(w, d) for w in WEIGHTS for d in DTYPES if d == "bf16" or not w.startswith("mx")]


def quantized(kind, *shape, dtype="bf16"):
    name, options = WEIGHTS[kind]
    return gr.quantize(torch.randn(shape, dtype=DTYPES[dtype]) / shape[-1] ** 0.5, name, **options)


class Recorder(TorchDispatchMode):
    """Notes each op that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        name = op.__name__.partition(".")[0]
        if not (op.is_view or name in ("new_empty", "empty", "_unsafe_view")):
            self.launches.append(name)
        return op(*args, **kwargs or {})


def stock_integers(q, bias, dtype):
    """vLLM's packers and its `apply` for GPTQ, AWQ and compressed-tensors."""
    (n, k), parts, span = q.shape, q.parts, q._operand.block[1]
    bits, (wide, deep) = int(q.format[3]), marlin_utils.marlin_padded_nk(n, k, span)
    kind = (
        scalar_types.uint4
        if "zeros" in parts
        else getattr(scalar_types, f"uint{bits}b{2**bits // 2}")
    )
    codes = (
        fields(parts["codes"].view(torch.int32), 4).flatten(1)
        if bits == 4
        else parts["codes"].int() + 128
    )
    codes = torch.nn.functional.pad(codes.T, (0, wide - n, 0, deep - k))
    words = marlin_utils_test.marlin_weights(
        codes, deep, wide, bits, marlin_utils_test.get_weight_perm(bits)
    )
    scales, zeros = (
        marlin_utils.marlin_pad_scales(parts[name].T, n, k, wide, deep, span)
        if name in parts
        else None
        for name in ("scales", "zeros")
    )
    return functools.partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=words,
        weight_scale=marlin_utils.marlin_permute_scales(scales.to(dtype), deep, wide, span),
        weight_zp=None
        if zeros is None
        else marlin_utils.marlin_zero_points(zeros, len(zeros), wide, 4),
        wtype=kind,
        output_size_per_partition=n,
        input_size_per_partition=k,
        bias=marlin_utils.marlin_permute_bias(marlin_utils.marlin_pad_dim(bias, n, wide)),
    )


def stock_floats(q, bias, dtype):
    """vLLM's own preparation of a layer, and its `apply`."""
    (n, k), parts, layer = q.shape, q.parts, torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = n, k
    layer.params_dtype = layer.orig_dtype = dtype
    layer.weight_block_size = [128, 128] if q.format == "fp8_block" else None
    tensors = {
        "weight": parts["codes"] if q.format.endswith("4") else parts["codes"].view(E4M3),
        "weight_scale": parts["scales"].view(E4M3) if q.format == "nvfp4" else parts["scales"],
        "bias": bias,
    }
    if q.format == "nvfp4":
        tensors["weight_global_scale"] = parts["global_scale"]
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    if q.format.endswith("4"):
        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
        outer = getattr(layer, "weight_global_scale", None)
        apply = functools.partial(
            marlin_utils_fp4.apply_fp4_marlin_linear, weight_global_scale=outer
        )
    elif q.format == "mxfp8":
        marlin_utils_fp8.prepare_mxfp8_layer_for_marlin(layer)
        apply = marlin_utils_fp8.apply_mxfp8_marlin_linear
    else:
        marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
        apply = marlin_utils_fp8.apply_fp8_marlin_linear
    held = {"weight": layer.weight, "weight_scale": layer.weight_scale, "bias": layer.bias}
    return functools.partial(apply, size_n=n, size_k=k, **held)


@pytest.mark.parametrize(("kind", "dtype"), PAIRS)
@pytest.mark.parametrize(("n", "k"), [(192, 256), (128, 128), (200, 384), (192, 192)])
def test_the_op_gets_the_very_arguments_that_vllm_would_give_it(monkeypatch, kind, dtype, n, k):
    play("sm_80")
    q, bias = quantized(kind, n, k, dtype=dtype), torch.randn(n, dtype=DTYPES[dtype])
    x, packed, seen = torch.randn(5, k, dtype=DTYPES[dtype]), gr.pack(q), []
    gr.route(x, packed, bias)
    real = torch.ops._C.marlin_gemm

    def spy(*args, **modes):
        seen.append([*args, *modes.values()])
        return real(*args, **modes)

    spy.default = spy
    monkeypatch.setattr(torch.ops._C, "marlin_gemm", spy)
    play("sm_80")
    with gr.settings(verify=False):
        mine = gr.route(x, packed, bias)
    stock = (stock_integers if kind.startswith("int") else stock_floats)(q, bias, DTYPES[dtype])
    theirs = stock(x, workspace=torch.zeros(4 * UNITS, dtype=torch.int32))

    close(theirs, expected(x, q.dequantize(), bias))
    assert torch.equal(mine, theirs)
    for place, (ours, vllms) in enumerate(zip(*seen, strict=True)):
        # vLLM gives no output. It pads a shared scale with zeros, where every code is zero anyway.
        if place == 1 or (place == 4 and n % 64 + k % 128 and kind in ("fp8-tensor", "fp8_block")):
            continue
        if isinstance(ours, torch.Tensor):
            assert (ours.dtype, ours.squeeze().shape) == (vllms.dtype, vllms.squeeze().shape)
            assert torch.equal(ours.flatten().view(torch.uint8), vllms.flatten().view(torch.uint8))
        else:
            assert ours == vllms


def test_shapes_are_padded_and_refused_as_in_vllm():
    sizes = (1, 64, 100, 128, 192, 576, 2880)
    for n, k, span in itertools.product(sizes, sizes, (-1, 32, 64, 128)):
        weight = gr.Operand("int4", (n, k), block=(1, span))
        assert MARLIN.sizes(weight) == marlin_utils.marlin_padded_nk(n, k, span)
        groups = machete_utils.query_machete_supported_group_sizes(torch.bfloat16)
        if machete_utils.check_machete_supports_shape(k, n)[0] and span in groups and not k % span:
            assert MACHETE.sizes(weight) == (n, k)
        else:
            with pytest.raises(gr.Unsupported):
                MACHETE.sizes(weight)


def own_cases():
    for kind, dtype in PAIRS:
        name, options = WEIGHTS[kind]
        base = Case(9, 128, 256, dtype, name, tuple(options.items()))
        yield replace(base, operands=("bias",), memory="stacked")
        yield replace(base, m=40, form="grouped", groups=3, operands=("row_scale",))
    base = Case(3, 128, 128, format="int4")
    yield from (replace(base, memory=memory) for memory in ("padded", "transposed", "misaligned"))
    yield replace(base, operands=("bias:f32", "residual"), activation=gr.SwiGLU())
    yield replace(base, m=1, memory="padded")
    for m, groups in ((1, 1), (2, 40), (50, 2), (80, 2), (300, 2)):
        yield replace(
            base, m=m, n=100, k=70, form="grouped", groups=groups, operands=("bias:groups",)
        )


@pytest.mark.parametrize("case", list(own_cases()), ids=str)
def test_each_kernel_is_right(case):
    assert run_case(OnCpu("sm_90"), case)


def test_the_conformance_cases():
    cases = [case for case in all_cases() if case.format and not (case.act_quant or case.x_format)]
    ran = {label.split()[0] for case in cases for label in run_case(OnCpu("sm_90"), case)}
    assert ran == {"marlin/marlin", "marlin/machete", "marlin/moe"}


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("held", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "fp8_block"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_scales_of_any_dtype_serve_either_x_and_can_be_written(arch, kind, held, dtype):
    play(arch)
    parts, x = quantized(kind, 128, 256).parts, torch.randn(4, 256, dtype=dtype)
    q = gr.QTensor.from_parts(kind, parts["codes"], parts["scales"].to(held))
    packed = gr.pack(q)
    assert gr.explain(x, packed).backend == "marlin"
    close(gr.route(x, packed), expected(x, q.dequantize()))
    packed.parts["scales"].mul_(2)
    close(gr.route(x, packed), expected(x, 2 * q.dequantize()))


@pytest.mark.parametrize("outer", [None, 0.5])
def test_nvfp4_experts_with_one_global_scale_or_none(outer):
    play("sm_80")
    parts, x = quantized("nvfp4", 2, 64, 128).parts, torch.randn(6, 128).bfloat16()
    q = gr.QTensor.from_parts("nvfp4", parts["codes"], parts["scales"], global_scale=outer)
    y = gr.route(x, gr.pack(q), offsets=torch.tensor([2, 6], dtype=torch.int32), backend="marlin")
    close(y[:2], expected(x[:2], q.dequantize()[0]))
    close(y[2:], expected(x[2:], q.dequantize()[1]))


@pytest.mark.parametrize(
    ("arch", "kind", "biased", "launches"),
    [
        ("sm_80", "int4", False, ["new_zeros", "marlin_gemm"]),
        ("sm_80", "int4-32-zeros", True, ["clone", "new_zeros", "marlin_gemm"]),
        ("sm_80", "mxfp4", False, ["new_zeros", "marlin_gemm"]),
        ("sm_80", "int8", False, ["_to_copy", "new_zeros", "marlin_gemm"]),
        ("sm_80", "fp8_block", False, ["mul", "new_zeros", "marlin_gemm"]),
        ("sm_80", "nvfp4", False, ["mul", "new_zeros", "marlin_gemm"]),
        ("sm_90", "int4", False, ["machete_mm"]),
        ("sm_90", "int4", True, ["machete_mm", "add"]),
    ],
)
def test_the_launches_of_a_decode_call(arch, kind, biased, launches):
    play(arch)
    x, packed = torch.randn(1, 256).bfloat16(), gr.pack(quantized(kind, 128, 256))
    bias = torch.randn(128).bfloat16() if biased else None
    assert launched(arch, x, packed, gr.Extras(bias)) == launches


def test_the_launches_of_a_grouped_call_read_nothing_back():
    play("sm_80")
    x, packed = torch.randn(4, 256).bfloat16(), gr.pack(quantized("int4", 8, 128, 256))
    extras = gr.Extras(offsets=torch.arange(8, dtype=torch.int32) // 2, row_scale=torch.rand(4))
    assert launched("sm_80", x, packed, extras) == [
        *("zero_", "new_zeros", "arange", "searchsorted"),
        *("moe_align_block_size", "moe_wna16_marlin_gemm"),
    ]


def launched(arch, x, weight, extras):
    problem, backend = gr.explain(x, weight, **extras._asdict()).problem, OnCpu(arch)
    (tactic,) = backend.tactics(problem)
    kernel = backend.build(problem, tactic)
    out = None if tactic.allocates else x.new_empty(problem.out_shape)
    with Recorder() as recorder:
        kernel(out, x, weight, extras)
    return recorder.launches


PROGRAM = """
import dataclasses, sys, torch
import gemm_router as gr
from gemm_router import kit
from gemm_router_marlin.rules import MarlinBackend

x, backend = torch.ones(1, 128, dtype=torch.bfloat16), MarlinBackend()
gr.list_backends(), gr.route(x, x)
found = gr.explain(x, gr.quantize(x, "int4"), device="sm_80")
assert found.backend == "marlin"
assert "+vllm-0." in backend.probe(dataclasses.replace(found.problem.device, present=True))
assert not kit.loaded_library("_C_stable_libtorch.abi3")
try:
    backend.build(found.problem, *backend.tactics(found.problem))
except kit.BuildError as error:  # this torch has no CUDA
    assert "vLLM's kernels do not load (lib" in str(error), error
else:
    assert torch.version.cuda
assert "vllm" not in sys.modules
"""


def test_vllm_is_never_imported_and_only_a_build_loads_its_kernels():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=300)
