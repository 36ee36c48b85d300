"""Repeats a small call of `moe` as one call of a backend, behind one of the fast path's guards."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from gemm_router.device import runtime
from gemm_router.errors import Unsupported, raise_if_out_of_memory, summary, warn_once
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.call.derive import is_contiguous
from gemm_router.routing.dispatch import fast_path
from gemm_router.routing.key import Options
from gemm_router.routing.lru import LRU
from gemm_router.routing.plan.passes import suppliers
from gemm_router.routing.plan.plan import Plan
from gemm_router.spec.epilogue import Extras
from gemm_router.torch_internals import is_profiling

_MOST_SLOTS = 256  # with more, the host's share of the time is small

# `x`, the ids, the operands that `Backend.build_moe` describes, and what a guard compares beside
# those: the options and each weight's record.
Request: TypeAlias = tuple[Any, Any, tuple[Any, ...], tuple[Options, str, str]]
Product: TypeAlias = tuple[torch.Tensor, torch.Tensor | QTensor, Extras, Options]
Run: TypeAlias = Callable[..., None]

hit: Callable[..., torch.Tensor | None] = fast_path.hit  # of a `Request`
_runs: LRU[tuple[Run | None]] = LRU()


def _can_join(plan: Plan) -> bool:
    """Whether the product's backend supplies the sort and the sum too, and nothing is copied."""
    choice = plan.choice
    if not choice or choice.passes or not choice.tactic.deterministic:
        return False
    own = suppliers(choice.problem.device, plan.call.settings)[:1] == [choice.entry]
    return own and all(is_contiguous(info) for _, info in plan.call.tensors())


def _join(
    request: Request, plans: Sequence[Plan], weights: Sequence[Any], result: torch.Tensor
) -> Run | None:
    """The backend's one call. Each step has been checked, so it only has to agree with them."""
    if not all(map(_can_join, plans)):
        return None
    x, ids, operands, _ = request
    choices = [plan.choice for plan in plans if plan.choice]
    names = [tuple(w._parts) if isinstance(w, QTensor) else ("data",) for w in weights]
    products = [(c.inner, c.tactic, parts) for c, parts in zip(choices, names, strict=True)]
    dtypes = ids.dtype, operands[0].dtype, result.dtype
    try:
        run = choices[0].backend.build_moe(products, ids.shape[-1], dtypes)
        run(again := torch.full_like(result, torch.inf), x, ids, operands)
        if torch.allclose(again, result, rtol=0, atol=0, equal_nan=True):
            return run
        fault = "differs from its steps"
    except Unsupported:
        return None
    except Exception as error:
        raise_if_out_of_memory(error)
        fault = f"failed ({summary(error)})"
    entry = choices[0].entry
    warn_once(("moe", entry.serial), f"{entry.name}'s expert layer {fault}, so it runs in steps")
    return None


def remember(request: Request, products: Sequence[Product], result: torch.Tensor) -> None:
    """Let `hit` serve calls like this one, which has just given `result` by those products."""
    x, ids, (scores, *_), _ = request
    if is_profiling() or not 0 < ids.numel() <= _MOST_SLOTS:
        return
    plans = [plan for product in products if (plan := fast_path.find(*product, None, False))]
    if len(plans) < len(products) or not all(t.is_contiguous() for t in (x, ids, scores)):
        return
    key = *plans, ids.shape[-1], ids.dtype, scores.dtype, result.dtype
    if not (known := _runs.get(key)):
        _runs.put(key, known := (_join(request, plans, [p[1] for p in products], result),))
    if run := known[0]:
        allocate = runtime(x.device.type).allocator(result.shape, result.dtype, x.device)
        fast_path.remember_run(request, plans[0].call, allocate, run)
