"""Activations in the product's own dtype, in no more passes than eager torch makes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router.kit import apply_epilogue

# step(y, extras, out) may overwrite `y`. Its result is `out`, or any tensor where that is None.
Step = Callable[[torch.Tensor, Any, Any], torch.Tensor]

_aten = torch.ops.aten
POINTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "relu": lambda y, out: torch.clamp_min(y, 0, out=out),
    "relu2": lambda y, out: torch.square(y.clamp_min_(0), out=out),
    "gelu": lambda y, out: _aten.gelu.out(y, out=out),
    "gelu_tanh": lambda y, out: _aten.gelu.out(y, approximate="tanh", out=out),
    "silu": lambda y, out: _aten.silu.out(y, out=out),
}
GLUS = ("swiglu", "geglu", "clamped_swiglu", "situglu")
GLU_LAYOUTS = ("halves", "interleaved", "blocks32")
_RUNS = {"interleaved": 1, "blocks32": 32}  # of gates, in columns
_HOST_VALUES = 1 << 16  # at a time, so that a definition's many temporaries stay in a CPU's cache
_MODERATE = 128  # a parameter past this, or its inverse, could leave float16's range on the way


def _splitter(layout: str) -> Callable[[torch.Tensor], tuple[torch.Tensor, ...]]:
    """Gives views of the gates and the ups. Unless they are halves, those gain a dimension."""
    if layout == "halves":
        return lambda both: both.chunk(2, -1)
    runs = (-1, 2, _RUNS[layout])
    return lambda both: both.unflatten(-1, runs).unbind(-2)


def _factors(glu: Any) -> Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """Gives two tensors whose product is the GLU's output. The first is new."""
    if isinstance(glu, gr.SwiGLU):
        return lambda gate, up: (F.silu(gate), up)
    if isinstance(glu, gr.GeGLU):
        return lambda gate, up: (F.gelu(gate, approximate=glu.approximate), up)

    def clamped(gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
        return gate.mul_(gate.mul(glu.alpha).sigmoid_()), up.add_(glu.offset)

    def saturating(gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        opened = gate.div(glu.beta1).tanh_().mul_(gate.sigmoid())
        return opened, up.div(glu.beta2).tanh_().mul_(glu.beta1 * glu.beta2)

    return clamped if isinstance(glu, gr.ClampedSwiGLU) else saturating


def _gated(glu: Any) -> Step:
    split, factors, halves = _splitter(glu.layout), _factors(glu), glu.layout == "halves"

    def step(y: torch.Tensor, extras: Any, out: Any) -> torch.Tensor:
        first, second = factors(*split(y))
        if out is None:
            return first.mul_(second) if halves else first.mul_(second).flatten(-2)
        torch.mul(first, second, out=out if halves else out.view(first.shape))
        return out  # type: ignore[no-any-return]

    return step


def _backward(glu: Any) -> Step:
    """torch's own derivatives, which work in float32 and round once."""
    split, factors = _splitter(glu.layout), _factors(glu)
    slope = _aten.silu_backward if isinstance(glu, gr.SwiGLU) else _aten.gelu_backward
    options = {"approximate": glu.approximate} if isinstance(glu, gr.GeGLU) else {}

    def step(y: torch.Tensor, extras: Any, out: Any) -> torch.Tensor:
        result: torch.Tensor = y.new_empty(extras.saved.shape) if out is None else out
        (gate, up), (by_gate, by_up) = split(extras.saved), split(result)
        y = y.view(gate.shape)
        torch.mul(factors(gate, up)[0], y, out=by_up)
        slope.grad_input(y.mul_(up), gate, **options, grad_input=by_gate)
        return result

    return step


def _pointwise(name: str) -> Step:
    function = POINTWISE[name]

    def step(y: torch.Tensor, extras: Any, out: Any) -> torch.Tensor:
        if out is None or out.dtype == y.dtype:
            return function(y, y if out is None else out)
        return out.copy_(function(y, y))  # type: ignore[no-any-return]

    return step


def _defined(activation: Any) -> Step:
    """The definition, in float32."""

    def apply(y: torch.Tensor, saved: torch.Tensor | None) -> torch.Tensor:
        return apply_epilogue(y.float(), activation, gr.Extras(saved=saved))

    def step(y: torch.Tensor, extras: Any, out: Any) -> torch.Tensor:
        saved = extras.saved
        if saved is None or not y.is_cpu or y.numel() <= _HOST_VALUES:
            result = apply(y, saved)
            return result.to(y.dtype).contiguous() if out is None else out.copy_(result)
        result = y.new_empty(saved.shape) if out is None else out
        rows = max(1, _HOST_VALUES // y.shape[-1])
        pieces = [t.flatten(0, -2).split(rows) if t.dim() > 1 else [t] for t in (result, y, saved)]
        for target, *given in zip(*pieces, strict=True):
            target.copy_(apply(*given))
        return result

    return step


def _is_moderate(glu: Any) -> bool:
    sizes = [abs(getattr(glu, name, 1)) for name in ("alpha", "limit", "offset", "beta1", "beta2")]
    return all(size == 0 or 1 / _MODERATE <= size <= _MODERATE for size in sizes)


def activation_step(problem: gr.Problem, dtype: torch.dtype) -> Step:
    """The problem's activation, for a product in `dtype`."""
    activation: Any = problem.activation
    glu = activation.glu if isinstance(activation, gr.DGLU) else activation
    if isinstance(activation, str):
        step = _pointwise(activation)
    elif activation is glu:
        step = _gated(glu) if _is_moderate(glu) else _defined(glu)
    else:  # the other slopes cross zero, where a 16-bit step on the way would lose every digit
        simple = isinstance(glu, gr.SwiGLU | gr.GeGLU) and problem.saved_dtype == dtype
        step = _backward(glu) if simple and dtype == problem.out_dtype else _defined(activation)
    if activation != "gelu" and getattr(glu, "approximate", None) != "none":
        return step
    # With AVX-512, torch's exact GELU makes NaN of infinity, which the definition mends.
    defined = _defined(activation)
    if "AVX512" not in torch.backends.cpu.get_cpu_capability():
        return step
    return lambda y, extras, out: (defined if y.is_cpu else step)(y, extras, out)
