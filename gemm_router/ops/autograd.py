"""What the ops do under autograd, forward-mode AD and `torch.func`. Importing it registers that."""

from collections.abc import Sequence
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.ops import functions
from gemm_router.ops.gradients import composite, needs_decomposing, needs_grad, rounds_x
from gemm_router.ops.library import meaning_of, unflatten
from gemm_router.torch_internals import autocast_off, below_autograd

_route, _route_out = torch.ops.gemm_router.route.default, torch.ops.gemm_router.route_out.default


def _decomposed(*arguments: Any) -> torch.Tensor:
    return composite(*unflatten(*arguments), meaning_of(arguments).out_dtype)


def _tensors(arguments: Sequence[Any]) -> list[Any]:
    xs, ws, *optional, _, _ = arguments
    return [*xs, *ws, *optional]


def _autograd(*arguments: Any) -> Any:
    tensors = _tensors(arguments)
    if needs_decomposing(tensors):
        return _decomposed(*arguments)
    if not needs_grad(tensors):
        return below_autograd(_route, *arguments)
    call = x, _, extras, options = unflatten(*arguments)
    with autocast_off():
        if rounds_x(x, options):
            return functions.Refused.apply(call, *tensors)  # type: ignore[no-untyped-call]
        if functions.is_one_product(extras, options):
            return functions.product(*call)
        return functions.in_steps(*call, meaning_of(arguments).out_dtype)


def _autograd_out(out: torch.Tensor, *arguments: Any) -> None:
    tensors = [out, *_tensors(arguments)]
    if needs_grad(tensors):
        raise InvalidRequest("out= carries no gradient, and an operand requires one; use no_grad")
    if needs_decomposing(tensors):
        _decomposed_out(out, *arguments)
    else:
        below_autograd(_route_out, out, *arguments)


def _decomposed_out(out: torch.Tensor, *arguments: Any) -> None:
    out.copy_(composite(*unflatten(*arguments), meaning_of(arguments, out).out_dtype))


_library = torch.library.Library("gemm_router", "FRAGMENT")
_library.impl("route", _autograd, "Autograd")
_library.impl("route", _decomposed, "FuncTorchBatchedDecomposition")
_library.impl("route", _decomposed, "Batched")  # as in `autograd.grad(is_grads_batched=True)`
_library.impl("route_out", _autograd_out, "Autograd")
_library.impl("route_out", _decomposed_out, "FuncTorchBatchedDecomposition")
