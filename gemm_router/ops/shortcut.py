"""Lets a compiled or exported graph call the op without torch's dispatcher. Importing it does that.

Going through the dispatcher into a Python kernel, once for autograd and once for the device, takes
ten times as long as a small product. Where `route` itself would not use the op, neither does this.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.ops.library import unflatten
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.call.validate import check_alpha
from gemm_router.routing.dispatch.fast_path import hit_lists
from gemm_router.routing.dispatch.run import dispatch, is_bare
from gemm_router.routing.key import NO_EXTRAS, Options
from gemm_router.routing.lru import LIMIT
from gemm_router.spec.epilogue import Extras
from gemm_router.torch_internals import as_no_view, intercepted, is_profiling, wrap_op

_ORDINARY = (torch.Tensor, torch.nn.Parameter)

# Each call's options and two outlines, under its record. In the core's layouts a record leaves out
# the sizes, so there the key adds them.
_known: dict[Hashable, tuple[Options, object, object]] = {}


def _outline(t: object) -> object:
    return vars(t) | {"_parts": dict.fromkeys(t._parts)} if isinstance(t, QTensor) else None


def _long_key(xs: Sequence[Any], ws: Sequence[Any], record: str) -> Hashable:
    parts = (*xs, *ws) if len(xs) > 1 else ws  # a lone x is dense, and its M varies
    return record, *[(t.shape, t.dtype) if type(t) in _ORDINARY else None for t in parts]


def _miss(arguments: Sequence[Any]) -> torch.Tensor | None:
    xs, ws, *_, record = arguments
    if intercepted() or is_profiling() or not all(map(is_bare, (*xs, *ws))):
        return None
    x, weight, extras, options = unflatten(*arguments)
    if isinstance(x, QTensor) and len(xs) == 1:  # a packed dense x, whose key would lack its sizes
        return None
    sizes = len(xs) > 1 or (isinstance(weight, QTensor) and weight._record[0] != "[")
    if len(_known) >= LIMIT:
        _known.clear()
    _known[_long_key(xs, ws, record) if sizes else record] = options, _outline(x), _outline(weight)
    try:
        return dispatch(x, weight, extras, options, None)
    except InvalidRequest:  # a batched gradient has no memory, and the dispatcher has its kernel
        return None


def _shortcut(through_dispatcher: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def route(
        x: Any,
        weight: Any,
        bias: Any,
        alpha_tensor: Any,
        offsets: Any,
        row_scale: Any,
        residual: Any,
        saved: Any,
        alpha: Any,
        record: str,
    ) -> torch.Tensor:
        if real := type(x[0]) in _ORDINARY and type(alpha) is float:
            extras, bare = NO_EXTRAS, None is bias is alpha_tensor is offsets is row_scale
            if not (bare and None is residual is saved and alpha == 1.0):
                check_alpha(alpha)
                scale = alpha if alpha_tensor is None else alpha_tensor
                extras = Extras(bias, scale, offsets, row_scale, residual, saved)
            known = _known.get(record) or _known.get(_long_key(x, weight, record))
            if known and (y := hit_lists(x, weight, extras, known)) is not None:
                return as_no_view(y)
        call = x, weight, bias, alpha_tensor, offsets, row_scale, residual, saved, alpha, record
        y = _miss(call) if real else None
        return through_dispatcher(*call) if y is None else as_no_view(y)

    return route


wrap_op(torch.ops.gemm_router.route.default, _shortcut)
