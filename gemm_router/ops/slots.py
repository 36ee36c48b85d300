"""`moe`'s sort and sum under a tracer. Compiled GPU code gets the backends' passes, as ops."""

from collections.abc import Callable
from typing import Any

import torch

from gemm_router.ops.gradients import needs_arithmetic
from gemm_router.routing.plan import moe_passes as passes
from gemm_router.spec.experts import sort_slots, sum_slots
from gemm_router.torch_internals import compiling, exporting


def _sum(y: torch.Tensor, places: torch.Tensor, experts: int, dtype: torch.dtype) -> torch.Tensor:
    total = y.new_empty((places.shape[0], y.shape[1]), dtype=dtype)
    passes.add(total, y.contiguous(), places.contiguous(), experts)
    return total


def _summed(y: torch.Tensor, places: torch.Tensor, _: int, dtype: torch.dtype) -> torch.Tensor:
    return sum_slots(y, places).to(dtype)


_library = torch.library.Library("gemm_router", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_router::{name}", fake, lib=_library)
    return getattr(torch.ops.gemm_router, name).default


_sort_op = _define(
    "sort_slots(Tensor x, Tensor ids, Tensor weights, int experts)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    passes.sort,
    sort_slots,
)
_sum_op = _define(
    "sum_slots(Tensor y, Tensor places, int experts, ScalarType dtype) -> Tensor", _sum, _summed
)


def _may_hide(*tensors: torch.Tensor) -> bool:
    """The ops have no derivatives, and an exported graph may be asked for some later.

    On a CPU, the compiler's own loops take less time than calling an op does.
    """
    if not compiling() or exporting() or tensors[0].is_cpu:
        return False
    return not needs_arithmetic(tensors)


def sort(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Any:
    """`sort_slots`."""
    return (_sort_op if _may_hide(x, weights) else sort_slots)(x, ids, weights, experts)


def add(y: torch.Tensor, places: torch.Tensor, experts: int, dtype: torch.dtype) -> torch.Tensor:
    """`sum_slots`, in that dtype."""
    total: torch.Tensor = (_sum_op if _may_hide(y) else _summed)(y, places, experts, dtype)
    return total
