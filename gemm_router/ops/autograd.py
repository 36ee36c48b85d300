"""What the ops do under autograd, forward-mode AD and `torch.func`. Importing it registers that."""

from collections.abc import Sequence
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.ops import gradients
from gemm_router.ops.library import meaning_of, unflatten
from gemm_router.torch_internals import below_autograd, is_transformed

_route, _route_out = torch.ops.gemm_router.route.default, torch.ops.gemm_router.route_out.default


def _decomposed(*arguments: Any) -> torch.Tensor:
    return gradients.composite(*unflatten(*arguments), meaning_of(arguments).out_dtype)


def _tensors(arguments: Sequence[Any]) -> list[Any]:
    xs, ws, *optional, _, _ = arguments
    return [*xs, *ws, *optional]


def _with_tensors(arguments: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
    xs, ws, *_, number, record = arguments
    a, b = len(xs), len(xs) + len(ws)
    return list(tensors[:a]), list(tensors[a:b]), *tensors[b:], number, record


def _needs_grad(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _needs_decomposing(tensors: Sequence[Any]) -> bool:
    """Forward-mode tangents and `torch.func` need to see the arithmetic."""
    return is_transformed([t for t in tensors if t is not None])


def needs_arithmetic(tensors: Sequence[Any]) -> bool:
    """Whether any kind of derivative is being taken through these."""
    return _needs_grad(tensors) or _needs_decomposing(tensors)


def _autograd(*arguments: Any) -> Any:
    tensors = _tensors(arguments)
    if _needs_decomposing(tensors):
        return _decomposed(*arguments)
    if not _needs_grad(tensors):
        return below_autograd(_route, *arguments)
    outline = _with_tensors(arguments, [None] * len(tensors))  # holds no tensor past the call
    return gradients.Routed.apply(  # type: ignore[no-untyped-call]
        lambda given: below_autograd(_route, *_with_tensors(outline, given)),
        lambda given: unflatten(*_with_tensors(outline, given)),
        len(tensors) - 2,  # the residual's place
        *tensors,
    )


def _autograd_out(out: torch.Tensor, *arguments: Any) -> None:
    tensors = [out, *_tensors(arguments)]
    if _needs_grad(tensors):
        raise InvalidRequest("out= carries no gradient, and an operand requires one; use no_grad")
    if _needs_decomposing(tensors):
        _decomposed_out(out, *arguments)
    else:
        below_autograd(_route_out, out, *arguments)


def _decomposed_out(out: torch.Tensor, *arguments: Any) -> None:
    out.copy_(gradients.composite(*unflatten(*arguments), meaning_of(arguments, out).out_dtype))


_library = torch.library.Library("gemm_router", "FRAGMENT")
_library.impl("route", _autograd, "Autograd")
_library.impl("route", _decomposed, "FuncTorchBatchedDecomposition")
_library.impl("route_out", _autograd_out, "Autograd")
_library.impl("route_out", _decomposed_out, "FuncTorchBatchedDecomposition")
