"""The kernels for ggml's and bitsandbytes' formats."""

import pytest
import torch

import gemm_router as gr
from gemm_router_cpu.formats import BLOCKWISE
from oracle import close, expected, operands
from tests.backends.cpu.test_cpu import ISAS, fenced, run

GGML = [("q4_k", {"group_size": 16}), *((name, {}) for name in BLOCKWISE if name.startswith("q"))]
TABLES = [("nf4", {}), ("nf4", {"group_size": 128}), ("fp4", {"group_size": 32})]
each = pytest.mark.parametrize(("format", "options"), GGML + TABLES, ids=str)
each_ggml = pytest.mark.parametrize(("format", "options"), GGML, ids=str)


def scrambled(format, options, n, k):
    """A weight whose codes and small scales take every value, as `gr.quantize`'s do not."""
    q = gr.quantize(operands(1, n, k)[1], format, **options)
    for part in q.parts.values():
        if not part.is_floating_point():
            part.view(torch.uint8).random_(256)
    return q


def in_int8(x):
    q = gr.quantize(x, "int8", group_size=128)
    return q.dequantize(torch.float64)


@pytest.mark.slow
@each
@pytest.mark.parametrize(("n", "k"), [(94, 1509), (34, 45)])
def test_every_arithmetic_and_height_reads_only_its_operands(format, options, n, k):
    q, x = scrambled(format, options, n, k), operands(37, n, k, torch.bfloat16)[0]
    x[:, ::50] *= 2.0**-12  # outliers, for int16
    packed = gr.pack(q)
    assert (packed.layout == "plain") == (k == 45)
    assert torch.equal(packed.dequantize(), q.dequantize())
    modes = [(x, None, x), (x.float(), None, x)]
    modes += [(x.float(), "int8", in_int8(x))] * ((format, options) in GGML)
    for w in (q, packed):
        w = w.with_parts({name: fenced(part) for name, part in w.parts.items()})
        for given, act_quant, rounded in modes:
            want = expected(rounded, q, activation=gr.SwiGLU())
            for m in (1, 2, 3, 4, 5, 37):
                for isa in ISAS:
                    splits, rows = 1 + m % 3, fenced(given[-m:])
                    got = run(isa, rows, w, splits, activation=gr.SwiGLU(), act_quant=act_quant)
                    torch.testing.assert_close(
                        got.double(),
                        want[-m:],
                        rtol=0,
                        atol=float(want.abs().max()) * (1e-5 if got.itemsize == 4 else 8e-3),
                    )


@each_ggml
@pytest.mark.parametrize("m", [1, 4])
def test_the_largest_codes_overflow_no_integer_sum(format, options, m):
    q = scrambled(format, options, 16, 256)
    for name in q.parts.keys() & {"codes", "high"}:
        q.parts[name][::2], q.parts[name][1::2] = 0, -1 if name == "high" else 255
    for isa in ISAS:
        for sign in (1, -1):
            x = torch.full((m, 256), sign * 255 / 128, dtype=torch.bfloat16)
            close(run(isa, x, q, act_quant="int8", out_dtype=torch.float32), expected(x, q))
            close(run(isa, x, q), expected(x, q))


@each
@pytest.mark.parametrize("m", [1, 5])
def test_float32_sees_each_weights_exact_value(format, options, m):
    q = scrambled(format, options, 16, 256)
    for isa in ISAS:
        for column in (0, 37, 122, 251):
            x = torch.eye(256)[column : column + m]
            assert torch.equal(run(isa, x, q), q.dequantize().T[column : column + m])


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "nf4"])
@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize("size", [1e-36, 1e36, torch.inf])
def test_activations_at_the_ends_of_float32(format, m, size):
    x, w = operands(m, 16, 256, torch.bfloat16)
    x[:, 3 if size == torch.inf else slice(None)] *= size
    q = gr.quantize(w, format)
    for isa in ISAS:
        close(run(isa, x, q), expected(x, q))
