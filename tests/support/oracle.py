"""The definitions, written out again in float64 with none of the package's code."""

import math

import torch

import gemm_router as gr

GLUS = [
    kind(*parameters, layout=layout)
    for kind, parameters in [
        (gr.SwiGLU, ()),
        (gr.GeGLU, ()),
        (gr.GeGLU, ("tanh",)),
        (gr.ClampedSwiGLU, ()),
        (gr.ClampedSwiGLU, (1.1, 2.0, -0.5)),
        (gr.SituGLU, ()),
        (gr.SituGLU, (0.7, 2.0)),
    ]
    for layout in ("halves", "interleaved", "blocks32")
]
FORMATS = ["int4", "int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def gelu(x, approximate):
    if approximate == "tanh":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * torch.erfc(-x / math.sqrt(2))


def activate(y, f):
    if f is None:
        return y
    if isinstance(f, str):
        return {
            "relu": y.clamp(min=0),
            "relu2": torch.where(y < 0, 0, y * y),
            "gelu": gelu(y, "none"),
            "gelu_tanh": gelu(y, "tanh"),
            "silu": y * sigmoid(y),
        }[f]
    column = torch.arange(y.shape[-1])
    gates = {
        "halves": column < len(column) // 2,
        "interleaved": column % 2 == 0,
        "blocks32": column % 64 < 32,
    }[f.layout]
    g, u = y[..., gates], y[..., ~gates]
    if isinstance(f, gr.SwiGLU):
        return g * sigmoid(g) * u
    if isinstance(f, gr.GeGLU):
        return gelu(g, f.approximate) * u
    if isinstance(f, gr.ClampedSwiGLU):
        g = g.clamp(max=f.limit)
        return g * sigmoid(f.alpha * g) * (u.clamp(-f.limit, f.limit) + f.offset)
    return f.beta1 * torch.tanh(g / f.beta1) * sigmoid(g) * f.beta2 * torch.tanh(u / f.beta2)


def values(t):
    return t.dequantize(torch.float64) if isinstance(t, gr.QTensor) else t.double()


def expected(x, weight, bias=None, *, activation=None, alpha=1.0, row_scale=None, residual=None):
    y = alpha * (values(x) @ values(weight).mT)
    if bias is not None:
        y = y + (bias[:, None] if bias.dim() == 2 else bias)
    y = activate(y, activation)
    if row_scale is not None:
        y = y * row_scale.reshape(*y.shape[:-1], 1)
    return y if residual is None else y + residual


def close(got, want):
    """Within a few roundings of the result's own dtype, against the result's size."""
    unit = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}[got.dtype]
    finite = want.detach()[want.isfinite()].double()
    size = float(finite.square().mean().sqrt()) if finite.numel() else 0.0
    got, want, bounds = got.double(), want.double(), {"rtol": unit, "atol": unit * size}
    # This decides as `assert_close` does. That is slow, above all at first, but says what differs.
    if got.shape != want.shape or not got.isclose(want, equal_nan=True, **bounds).all():
        torch.testing.assert_close(got, want, equal_nan=True, **bounds)


def operands(m=5, n=64, k=96, dtype=torch.float32):
    return torch.randn(m, k).to(dtype), (torch.randn(n, k) * 2 * k**-0.5).to(dtype)
