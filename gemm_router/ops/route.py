"""`route`, and the decision between running a call directly and showing it to torch as an op."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.ops import autograd, rows, shortcut  # noqa: F401  (each adds to the ops)
from gemm_router.ops.library import call_op
from gemm_router.quant.qtensor import QTensor, unwrapped
from gemm_router.routing.call.validate import check_alpha, make_options
from gemm_router.routing.dispatch.fast_path import hit
from gemm_router.routing.dispatch.run import dispatch
from gemm_router.routing.key import NO_EXTRAS, Options
from gemm_router.spec.activations import Activation
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, DENSE_NAMES
from gemm_router.torch_internals import autocast_off, compiling, intercepted, is_autocasting


class _Default(float):
    """Dynamo makes a plain float default symbolic, and then has to trace a second time."""


NO_OPTIONS, _ONE = Options(), _Default(1)


def route(
    x: torch.Tensor | QTensor,
    weight: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    activation: Activation = None,
    alpha: float | torch.Tensor = _ONE,
    row_scale: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    saved: torch.Tensor | None = None,
    act_quant: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: str | Collection[str] | None = None,
) -> torch.Tensor:
    """`row_scale * activation(alpha * x @ weight.T + bias) + residual`, summed in float32 or wider.

    It runs on the fastest correct kernel that the operands' device has.

    Args:
        x: `[..., K]`; `[B, M, K]` for a batch; `[M, K]`, sorted by group, with `offsets`.
        weight: `[N, K]`, `[B, N, K]` or `[E, N, K]`, as a tensor or a `QTensor`.
        bias: `[N]`, or a row for each matrix of the weight.
        activation: `"relu"`, `"relu2"`, `"gelu"`, `"gelu_tanh"`, `"silu"`, a GLU, or `DGLU(glu)`.
        alpha: A number, or a tensor of one value or of one for each group.
        row_scale: One value for each row.
        residual: In the output's shape. It may be `out` itself.
        offsets: int32 `[E]`, where each group's rows end. Rows past the last end come out zero.
        saved: The forward pre-activation, for `DGLU`.
        act_quant: A format to round `x` to first. It is part of the result, not a hint.
        out_dtype: The output's dtype, if not that of `out` or else of `x`.
        out: A tensor to write into. It must not overlap an input.
        backend: The only backends to consider. Their order means nothing.

    Raises:
        InvalidRequest: An argument is wrong. Nothing has been written.
        NoBackendError: No allowed backend can run the call.
    """
    eager, extras, options = not compiling(), NO_EXTRAS, NO_OPTIONS
    if not (eager and alpha is _ONE and bias is offsets is row_scale is residual is saved is None):
        # torch 2.11 cannot trace `is` between a symbolic float and an object.
        scale = 1.0 if type(alpha) is _Default else read_alpha(alpha)
        extras = Extras(bias, scale, offsets, row_scale, residual, saved)
    if not (activation is None and act_quant is None and out_dtype is None and backend is None):
        options = make_options(activation, act_quant, out_dtype, backend)
    if isinstance(weight, QTensor) and weight._held is not None:  # `unwrapped`, less its call
        weight = weight._held
    if eager and out is None and (y := hit(x, weight, extras, options)) is not None:
        return y
    return run(x, weight, extras, options, out)


def run(x: Any, weight: Any, extras: Extras, options: Options, out: Any) -> torch.Tensor:
    """Make the call directly where that is safe, and else as one torch op."""
    x, weight = unwrapped(x), unwrapped(weight)
    y = None
    if not intercepted():
        y = dispatch(x, weight, extras, options, out)
    elif not compiling() and is_autocasting() and out is None and type(x) is torch.Tensor:
        x, weight, extras, options = autocast(x, weight, extras, options, None)
        with autocast_off():
            if (y := hit(x, weight, extras, options)) is None and not intercepted():
                y = dispatch(x, weight, extras, options, None)
    if y is None:
        check_types(x, weight, extras, out)
        y = call_op(*autocast(x, weight, extras, options, out), out)
    return y


def read_alpha(alpha: object) -> float | torch.Tensor:
    """`alpha` as a tensor or a Python float."""
    if isinstance(alpha, torch.Tensor):
        return alpha
    if isinstance(alpha, bool) or not isinstance(alpha, Real | torch.SymFloat):
        raise InvalidRequest(f"alpha={alpha!r} is not a number or a tensor")
    if not compiling():  # there it may be symbolic, and the op checks it when it runs
        check_alpha(alpha)
    return float(alpha)


def check_types(x: object, weight: object, extras: Extras, out: object) -> None:
    """Refuse an operand that is no dense tensor."""
    for name, value in {"x": x, "weight": weight, **extras._asdict(), "out": out}.items():
        main = name in ("x", "weight")
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise InvalidRequest(f"{name} is sparse or nested ({value.layout}), not dense")
        elif not (isinstance(value, QTensor) if main else value is None or name == "alpha"):
            kinds = "a tensor or a QTensor" if main else "a tensor"
            raise InvalidRequest(f"{name} must be {kinds}, got {type(value).__name__}")


def _cast(t: Any, dtype: torch.dtype) -> Any:
    castable = isinstance(t, torch.Tensor) and t.dtype is not dtype and t.dtype in DENSE_NAMES
    return t.to(dtype) if castable else t


def autocast(
    x: Any, weight: Any, extras: Extras, options: Options, out: Any
) -> tuple[Any, Any, Extras, Options]:
    """The call with the casts that `F.linear` gets under autocast."""
    kind = "cpu" if isinstance(x, torch.Tensor) and x.is_cpu else x.device.type
    # torch 2.11's Dynamo cannot trace the question.
    available = kind != "meta" if compiling() else torch.amp.is_autocast_available(kind)
    if not (available and torch.is_autocast_enabled(kind)):
        return x, weight, extras, options
    low = torch.get_autocast_dtype(kind)
    if options.out_dtype is None and out is None:
        options = Options(options.activation, options.act_quant, low, options.backend)
    # A packed weight keeps its dtype, so there x takes that one.
    dtype = DENSE.get(weight.format, low) if isinstance(weight, QTensor) else low
    if (bias := _cast(extras.bias, dtype)) is not extras.bias:
        extras = extras._replace(bias=bias)
    return _cast(x, dtype), _cast(weight, dtype), extras, options
