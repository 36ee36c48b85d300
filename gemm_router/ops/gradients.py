"""When a derivative is being taken, and the call in plain torch operations for any that can be."""

from collections.abc import Sequence
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.key import Options
from gemm_router.spec.epilogue import Extras, apply_epilogue, row_groups
from gemm_router.torch_internals import autocast_off, is_transformed


def needs_grad(tensors: Sequence[Any]) -> bool:
    """Whether autograd is recording for any of them. They may be anything."""
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def needs_decomposing(tensors: Sequence[Any]) -> bool:
    """Forward-mode tangents and `torch.func` need to see the arithmetic."""
    return is_transformed([t for t in tensors if t is not None])


def needs_arithmetic(tensors: Sequence[Any]) -> bool:
    """Whether any kind of derivative is being taken through these."""
    return needs_grad(tensors) or needs_decomposing(tensors)


def rounds_x(x: Any, options: Options) -> bool:
    """Whether the call quantizes `x`, which leaves it with no gradient."""
    return bool(options.act_quant) and not isinstance(x, QTensor)


def no_gradient(options: Options) -> InvalidRequest:
    """The error for such a call."""
    return InvalidRequest(f"act_quant={options.act_quant!r} rounds x, so the call has no gradient")


def composite(
    x: Any, weight: Any, extras: Extras, options: Options, out_dtype: torch.dtype
) -> torch.Tensor:
    """The call in operations that every transform of torch's understands."""
    if rounds_x(x, options):
        raise no_gradient(options)
    x, weight = (t.dequantize() if isinstance(t, QTensor) else t.float() for t in (x, weight))
    with autocast_off():
        if extras.offsets is None:
            product = x @ weight.transpose(-1, -2)
        else:
            # Masks, so that the offsets are never read. Rows are masked on both sides of the
            # product, so that one group's NaN reaches no other's output or gradient.
            group = row_groups(extras.offsets, x.shape[0])[:, None]
            product = x.new_zeros(x.shape[0], weight.shape[1])
            for index, matrix in enumerate(weight):
                mine = group == index
                product = torch.where(mine, torch.where(mine, x, 0) @ matrix.t(), product)
        return apply_epilogue(product, options.activation, extras).to(out_dtype)
