"""A call that needs gradients, as autograd functions: the product, and then its epilogue.

As in eager torch, the pre-activation is kept, and each step frees what it saved before the next
one runs.
"""

from typing import Any

import torch
import torch.nn.functional as F

from gemm_router.ops.backward import glu_gradient, input_gradient, weight_gradient
from gemm_router.ops.gradients import needs_grad, no_gradient
from gemm_router.ops.library import call_op, from_parts, to_parts
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.key import Options
from gemm_router.settings import current
from gemm_router.spec.activations import DGLU, GLU, POINTWISE, GeGLU, SwiGLU
from gemm_router.spec.epilogue import Extras, apply_epilogue, row_groups
from gemm_router.torch_internals import autocast_off

Gradients = tuple[torch.Tensor | None, ...]


def _gated(pre: torch.Tensor, glu: GLU) -> torch.Tensor:
    """The longer formulas would round too often in 16 bits, and their parameters may not fit."""
    return glu(pre) if isinstance(glu, SwiGLU | GeGLU) else glu(pre.float()).to(pre.dtype)


def _bias_gradient(gradient: torch.Tensor, shape: torch.Size, offsets: Any) -> torch.Tensor:
    if offsets is not None:
        sums = gradient.new_zeros(offsets.shape[0] + 1, shape[-1], dtype=torch.float32)
        groups = row_groups(offsets, gradient.shape[0])
        return sums.index_add(0, groups, gradient.float())[:-1].sum_to_size(shape)
    return gradient.sum(1) if len(shape) == 2 else gradient.sum_to_size(shape)


class _Product(torch.autograd.Function):
    """`alpha * glu(x) @ weight.T + bias + residual`, where `glu` may be None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Any,
        weight: Any,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        extras: Extras,
        options: Options,
        glu: GLU | None,
    ) -> torch.Tensor:
        for_x, for_weight, *_ = ctx.needs_input_grad
        (xs, ctx.x_record), (ws, ctx.weight_record) = to_parts(x), to_parts(weight)
        # Each operand serves only the other's gradient, so a frozen layer keeps no activations.
        xs, ws = xs if for_weight or glu else [], ws if for_x else []
        alpha = extras.alpha if isinstance(extras.alpha, torch.Tensor) else None
        ctx.save_for_backward(extras.offsets, alpha, *xs, *ws)
        ctx.x_parts, ctx.backend, ctx.glu = len(xs), options.backend, glu
        ctx.alpha, ctx.stacked = extras.alpha if alpha is None else None, len(weight.shape) == 3
        ctx.bias_shape = None if bias is None else bias.shape
        if for_x or for_weight:
            ctx.dtype = x.dtype if for_x else weight.dtype
        # A gradient that lies otherwise than its parameter is copied.
        ctx.transposed = for_weight and weight.stride(-1) != 1
        return call_op(_gated(x, glu) if glu else x, weight, extras, options, None)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        for_x, for_weight, for_bias, for_residual, *_ = ctx.needs_input_grad
        offsets, alpha, *parts = ctx.saved_tensors
        xs, ws, glu = parts[: ctx.x_parts], parts[ctx.x_parts :], ctx.glu
        by_x = by_weight = None
        by_bias = _bias_gradient(gradient, ctx.bias_shape, offsets) if for_bias else None
        by_residual = gradient if for_residual else None
        with autocast_off():
            if alpha is not None or ctx.alpha != 1:
                scale = Extras(alpha=ctx.alpha if alpha is None else alpha, offsets=offsets)
                gradient = apply_epilogue(gradient, None, scale)
            if for_x or for_weight:
                gradient = gradient.to(ctx.dtype).contiguous()
            if for_x:  # first, so that its scratch is freed before the larger gradient exists
                weight, pre = (ws, ctx.weight_record), xs[0] if glu else None
                by_x = input_gradient(gradient, *weight, offsets, glu, pre, ctx.backend)
            if for_weight:
                x = from_parts(xs, ctx.x_record)
                x = x.dequantize(ctx.dtype) if isinstance(x, QTensor) else x
                x = _gated(x, glu) if glu else x
                rest = offsets, ctx.stacked, ctx.backend
                if ctx.transposed:
                    by_weight = weight_gradient(x, gradient, *rest).transpose(-1, -2)
                else:
                    by_weight = weight_gradient(gradient, x, *rest)
        return by_x, by_weight, by_bias, by_residual, None, None, None


class _Gate(torch.autograd.Function):
    """A GLU that saves only its input."""

    @staticmethod
    def forward(ctx: Any, pre: torch.Tensor, glu: GLU) -> torch.Tensor:
        ctx.save_for_backward(pre)
        ctx.glu = glu
        return _gated(pre, glu)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        with autocast_off():
            return glu_gradient(gradient, ctx.saved_tensors[0], ctx.glu), None


class Refused(torch.autograd.Function):
    """A call that rounds `x`. It raises only in the backward pass, since there may be none."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Any, Extras, Options], *_: Any) -> torch.Tensor:
        ctx.options = call[-1]
        return call_op(*call, None)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        raise no_gradient(ctx.options)


def is_one_product(extras: Extras, options: Options) -> bool:
    """Whether `product` can take the whole call."""
    return (
        options.activation is None
        and extras.row_scale is None
        and (extras.residual is None or extras.offsets is None)
        and not needs_grad([extras.alpha])
    )


def product(
    x: Any, weight: Any, extras: Extras, options: Options, glu: GLU | None = None
) -> torch.Tensor:
    """The routed product. With `glu`, `x` is its input, and the backward product fuses `DGLU`."""
    inputs = x, weight, extras.bias, extras.residual
    y: torch.Tensor = _Product.apply(*inputs, extras, options, glu)  # type: ignore[no-untyped-call]
    return y


def _activated(pre: torch.Tensor, activation: str | GLU | None) -> torch.Tensor:
    if isinstance(activation, GLU):
        gated: torch.Tensor = _Gate.apply(pre, activation)  # type: ignore[no-untyped-call]
        return gated
    if activation == "relu":  # torch's saves its result, which the caller may then not update
        return F.threshold(pre, 0, 0)
    return pre if activation is None else POINTWISE[activation](pre)


def in_steps(
    x: Any, weight: Any, extras: Extras, options: Options, out_dtype: torch.dtype
) -> torch.Tensor:
    """Any valid call."""
    activation, offsets = options.activation, extras.offsets
    bare = options._replace(activation=None, out_dtype=out_dtype)
    if (
        isinstance(activation, DGLU)
        or needs_grad([extras.alpha])
        or (out_dtype == torch.float16 and extras.row_scale is not None)  # it may undo an overflow
    ):
        y = product(x, weight, Extras(offsets=offsets), bare._replace(out_dtype=torch.float32))
        y = apply_epilogue(y, activation, extras)
    else:
        y = _activated(product(x, weight, Extras(*extras[:3]), bare), activation)
        if extras.row_scale is not None or extras.residual is not None:
            y = apply_epilogue(y, None, extras._replace(bias=None, alpha=1.0))
    y = y.to(out_dtype).contiguous()
    if current().batch_invariant:  # which only the fused kernel promises
        with torch.no_grad():
            y.copy_(call_op(x, weight, extras, options, None))
    return y
