"""`pack`: moves a weight, without loss, into the layout that will run it fastest."""

from collections.abc import Collection
from typing import Any

import torch

from gemm_router.errors import (
    InvalidRequest,
    Unsupported,
    raise_if_out_of_memory,
    summary,
    warn_once,
)
from gemm_router.ops.explain import call_of
from gemm_router.quant.layouts import PLAIN_LAYOUT, Layout
from gemm_router.quant.qtensor import QTensor, row_ranges, unwrapped
from gemm_router.routing.autotune.layouts import tune_layout
from gemm_router.routing.key import Call
from gemm_router.routing.ranking.layouts import (
    USUAL_M,
    best_layouts,
    serves,
    usual_dtype,
    with_rows,
)
from gemm_router.spec.activations import Activation
from gemm_router.spec.formats import DENSE_NAMES
from gemm_router.torch_internals import autocast_off


def check_rows(m: object) -> None:
    """Refuse a hint at M that is no size."""
    if not isinstance(m, int) or isinstance(m, bool) or m < 1:
        raise InvalidRequest(f"m={m!r} is not a whole number above 0")


def check_x_dtype(dtype: object) -> None:
    """Refuse a hint at a dtype that `x` cannot have."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DENSE_NAMES):
        raise InvalidRequest(f"x_dtype={dtype!r} is not torch.float32, float16 or bfloat16")


def typical_call(weight: QTensor, m: int, bias: Any = None, **options: Any) -> Call:
    """A call of `m` rows that the weight might get."""
    dtype = usual_dtype(weight._operand, getattr(bias, "dtype", None))
    with autocast_off():
        call = call_of(torch.empty(0, dtype=dtype, device=weight.device), weight, bias, **options)
    return with_rows(call, m, dtype)._replace(bias=call.bias, options=call.options)


def _same_rows(one: QTensor, other: QTensor) -> bool:
    """Bit for bit, or else in value: some formats of FP8 have no negative zero."""
    if one._forms != other._forms:
        return False
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    pairs = [(part, other.parts[name], raw[part.itemsize]) for name, part in one.parts.items()]
    return all(torch.equal(a.view(bits), b.view(bits)) for a, b, bits in pairs) or torch.allclose(
        one.dequantize(), other.dequantize(), rtol=0, atol=0, equal_nan=True
    )


def _same_values(one: QTensor, other: QTensor) -> bool:
    if len(one.shape) == 3:
        return all(_same_values(one._matrix(i), other._matrix(i)) for i in range(one.shape[0]))
    # Larger pieces take longer, and leave holes that the C library's heap does not give back.
    ranges = row_ranges(one.shape[0], one.shape[1], 1 << 19)
    return all(_same_rows(one._rows(*rows), other._rows(*rows)) for rows in ranges)


def _try_layout(weight: QTensor, layout: Layout) -> QTensor | None:
    if layout is PLAIN_LAYOUT:
        return weight._in_layout(layout)
    try:
        packed = weight._in_layout(layout)
        if packed is weight or _same_values(weight, packed):
            return packed
        fault = "did not unpack to the same values"
    except Unsupported:
        return None
    except Exception as error:
        raise_if_out_of_memory(error)
        fault = f"failed ({summary(error)})"
    warn_once(
        ("layout", layout.name), f"layout {layout} {fault}, so weights are not packed into it"
    )
    return None


def pack(
    weight: torch.Tensor | QTensor,
    *,
    backend: str | Collection[str] | None = None,
    activation: Activation = None,
    act_quant: str | None = None,
    m: int | None = None,
    x_dtype: torch.dtype | None = None,
) -> QTensor:
    """The same weight in a fast layout for its device, or in the plain one if none is better.

    The keywords hint at how it will be used, and never change its meaning. A packed weight is a
    constant: gradients pass through it, but none reaches it. In an `autotune` block the layouts
    are timed, at `m` or else at a decode and a prefill size, and later calls use the winner.
    For a quantized weight it assumes a bf16 `x`, or f16 if the scales are. If yours has another
    dtype, `x_dtype` rules out the layouts that have no kernel for it.
    """
    if isinstance(weight := unwrapped(weight), torch.Tensor) and weight.dtype in DENSE_NAMES:
        weight = QTensor._dense(weight.resolve_neg())
    if not isinstance(weight, QTensor):
        got = getattr(weight, "dtype", type(weight).__name__)
        raise InvalidRequest(
            f"pack takes a QTensor or a float32, float16 or bfloat16 tensor, got {got}"
        )
    if len(weight.shape) not in (2, 3):
        raise InvalidRequest(f"a weight is [N, K] or [E, N, K], got shape {list(weight.shape)}")
    check_rows(rows := USUAL_M if m is None else m)
    check_x_dtype(x_dtype)
    hints = {"activation": activation, "act_quant": act_quant, "backend": backend}
    call = typical_call(weight, rows, **hints)
    if 0 in weight.shape or weight.device.type == "meta":
        return weight

    def with_call(layout: Layout) -> tuple[QTensor, Call] | None:
        packed = _try_layout(weight, layout)
        return None if packed is None else (packed, typical_call(packed, rows, **hints))

    if call.settings.tuning:
        tune_layout(call, m, with_call)
    layouts = (one for one in best_layouts(call, m, tries=True) if serves(call, one, x_dtype, None))
    tried = (_try_layout(weight, layout) for layout in layouts)
    return next(filter(None, tried))  # the last is the plain layout, which holds any weight
