"""The formats, against their definitions and against bytes that torchao made."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import gemm_router as gr
from gemm_router.spec.formats import numbers
from oracle import FORMATS, close, expected, operands

EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
MX_TYPES = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class LargestFloats(TorchDispatchMode):
    """Notes the size of the largest new float32 tensor."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if getattr(result, "dtype", None) == torch.float32 and not op.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_8_bit_floats_agree_with_torchs_own():
    same(numbers.from_minifloat(EVERY_BYTE, "e4m3"), EVERY_BYTE.view(torch.float8_e4m3fn).float())
    same(numbers.from_e8m0(EVERY_BYTE), EVERY_BYTE.view(torch.float8_e8m0fnu).float())
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = values[~values.isnan()]
    same(
        numbers.to_minifloat(values, "e4m3"),
        values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8),
    )


def test_e2m1_ties_go_to_the_even_code():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -0.26, -100])
    assert numbers.to_minifloat(values, "e2m1").tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 9, 15]
    assert numbers.from_minifloat(EVERY_BYTE[:8], "e2m1").tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_int4s_bytes():
    q = gr.quantize(torch.tensor([[14.0, -14, 1, 3, 0]]), "int4")
    assert (q.parts["codes"].tolist(), q.parts["scales"].tolist()) == (
        [[0x1F, 0xA8, 0x08]],
        [[2.0]],
    )
    q = gr.quantize(torch.tensor([[-3.0, 12, 0, 5]]), "int4", symmetric=False)
    assert (q.parts["codes"].tolist(), q.parts["zeros"].tolist()) == ([[0xF0, 0x83]], [[3]])


def test_an_mx_scale_rounds_up():
    w = torch.tensor([[6.0], [6.001], [0.0], [3e38], [1e-44]])
    assert gr.quantize(w, "mxfp4").parts["scales"].flatten().tolist() == [127, 128, 0, 253, 0]


@pytest.mark.parametrize("format", MX_TYPES)
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_mx_against_torchao(backend, format, swizzled, scale):
    x, w = operands(n=150, k=224)
    w[3, 32:64] = 0
    theirs = MXTensor.to_mx(
        w * scale, MX_TYPES[format], 32, ScaleCalculationMode.RCEIL, is_swizzled_scales=swizzled
    )
    values = theirs.dequantize(torch.float32)
    q = gr.QTensor.from_parts(format, theirs.qdata, theirs.scale, swizzled=swizzled)
    same(q.dequantize(), values)
    same(gr.quantize(w * scale, format).dequantize(), values)
    close(gr.route(x, gr.pack(q, backend=backend), backend=backend), expected(x, values))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_nvfp4_against_torchao(swizzled, scale):
    x, w = operands(n=150, k=208)
    w = w * scale
    outer = per_tensor_amax_to_scale(w.abs().max())
    theirs = NVFP4Tensor.to_nvfp4(w, per_tensor_scale=outer, is_swizzled_scales=swizzled)
    values = theirs.dequantize(torch.float32)
    q = gr.QTensor.from_parts(
        "nvfp4", theirs.qdata, theirs.scale, global_scale=outer, swizzled=swizzled
    )
    for ours in (q, gr.quantize(w, "nvfp4")):
        torch.testing.assert_close(ours.dequantize(), values, rtol=3e-7, atol=0)
    close(gr.route(x, q), expected(x, values))


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 200), min_size=2, max_size=2),
    group=st.sampled_from([32, 64, 128, -1]),
    symmetric=st.booleans(),
    shift=st.sampled_from([0, 5, -5]),
    exponent=st.integers(-30, 30),
)
def test_int4_is_within_half_a_step(shape, group, symmetric, shift, exponent):
    w = (
        torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])) + shift
    ) * 10.0**exponent
    q = gr.quantize(w, "int4", group_size=group, symmetric=symmetric)
    steps = q.parts["scales"].repeat_interleave(group if group > 0 else shape[1], 1)[:, : shape[1]]
    assert q.shape == w.shape and ((q.dequantize() - w).abs() <= 0.5001 * steps).all()
    same(gr.pack(q).dequantize(), q.dequantize())


@pytest.mark.parametrize("format", FORMATS)
def test_zero_blocks_stay_zero_and_experts_are_independent(backend, format):
    w = torch.randn(3, 160, 576) * torch.tensor([0, 1e-6, 1e6])[:, None, None]
    w[1, :128, :128] = 0
    q = gr.quantize(w, format)
    values = q.dequantize()
    assert not values[0].any() and not values[1, :128, :128].any()
    for e in (1, 2):
        same(values[e], gr.quantize(w[e], format).dequantize())
        assert (values[e] - w[e]).norm() < (0.13 if "4" in format else 0.03) * w[e].norm()
    x = torch.randn(3, 2, 576)
    for got, want in zip(gr.route(x, q, backend=backend), expected(x, values), strict=True):
        close(got, want)


@pytest.mark.parametrize("format", FORMATS)
def test_a_stack_is_encoded_in_small_chunks_that_change_nothing(format, monkeypatch):
    w = torch.randn(2, 3, 130, 200).mT * torch.logspace(-3, 3, 3)[:, None, None]
    at_once = gr.quantize(w, format).parts
    monkeypatch.setattr("gemm_router.quant.quantize.CHUNK_VALUES", 128 * 130)
    with LargestFloats() as floats:
        in_chunks = gr.quantize(w, format).parts
    assert floats.largest <= 128 * 256  # with K padded to a whole group
    same(dict(in_chunks), dict(at_once))
    w[1, 2, 199, 7] = torch.inf
    with pytest.raises(gr.InvalidRequest, match=r"inf at index \[1, 2, 199, 7\]"):
        gr.quantize(w, format)


def rounded(x, mode, weight):
    """What `act_quant` means, with each row quantized as a tensor of its own."""
    options = {"group_size": 32} if weight.format == "int4" and mode == "int8" else {}
    return torch.cat([gr.quantize(row[None], mode, **options).dequantize() for row in x])


@pytest.mark.slow
@pytest.mark.parametrize("mode", FORMATS[1:])
@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("m", [3, 30])
def test_act_quant_rounds_each_row_by_itself(backend, mode, format, m):
    x, w = operands(m, k=200, dtype=torch.bfloat16)
    x = x * torch.logspace(-12, 12, m)[:, None].bfloat16()
    x[1] = 0
    q = gr.quantize(w, format, **({"group_size": 32} if format == "int4" else {}))
    y = gr.route(x, q, act_quant=mode, out_dtype=torch.float32, backend=backend)
    for got, want in zip(y, expected(rounded(x, mode, q), q), strict=True):
        close(got, want)


@pytest.mark.parametrize("mode", FORMATS[1:])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_act_quant_keeps_nan_and_infinity_in_their_row(backend, mode, bad):
    x, w = operands()
    x[2, 40] = bad
    y = gr.route(x, gr.quantize(w, "int4"), act_quant=mode, backend=backend)
    assert y[2].isnan().all() and y[[0, 1, 3, 4]].isfinite().all()


def test_a_static_input_scale(backend):
    x, w = operands()
    q = gr.quantize(w, "fp8", input_scale=0.004)
    static = (x / q.input_scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * q.input_scale
    close(gr.route(x, q, act_quant="fp8", backend=backend), expected(static, q))
    close(gr.route(x, q, backend=backend), expected(x, q))
    arrived = gr.quantize(x, "fp8")  # it overrides the weight's scale
    close(
        gr.route(arrived, q, act_quant="fp8", out_dtype=x.dtype, backend=backend),
        expected(arrived, q),
    )

    whole = gr.quantize(x, "nvfp4")
    q = gr.quantize(w, "nvfp4", input_scale=whole.parts["global_scale"].squeeze())
    close(gr.route(x, q, act_quant="nvfp4", backend=backend), expected(whole, q))
