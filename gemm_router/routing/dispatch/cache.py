"""The plan cache. It is bounded, and holds no tensor and no address."""

from typing import Any

from gemm_router.errors import InvalidRequest, summary
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.dispatch import fast_path
from gemm_router.routing.dispatch.resizing import is_resizable, loose_key, resize
from gemm_router.routing.key import Call, Options, make_key
from gemm_router.routing.lru import LRU
from gemm_router.routing.plan.plan import Plan
from gemm_router.routing.planner import count_plan, make_plan
from gemm_router.spec.epilogue import Extras
from gemm_router.torch_internals import warn_of_losses

plans: LRU[Plan] = LRU()
_generation = 0  # of the registry, when those were made


def clear() -> None:
    """Forget every plan."""
    plans.clear()
    fast_path.guards.clear()


def look_up(
    x: Any, weight: Any, extras: Extras, options: Options, out: Any, below_op: bool
) -> Plan:
    """The plan under the call's key, which is made on a miss."""
    global _generation
    for operand in (x, weight):
        if type(operand) is QTensor:
            operand._check_forms(operand._parts)  # assigning to a part's `.data` can change them
    try:
        key = make_key(x, weight, extras, options, out)
    except RuntimeError as error:
        raise InvalidRequest(f"an operand is not a dense tensor: {summary(error)}") from error
    plan = plans.get(key)
    if plan is None:
        warn_of_losses()
        call = Call.of(key)
        if call.generation > _generation:  # the older plans can never be hit again
            _generation = call.generation
            clear()
        loose = loose_key(call)
        similar = plans.get(loose) if loose else None
        if not (plan := similar and resize(similar, call)):
            plan, keep = make_plan(call, weight)
            count_plan(plan)
            if not keep:
                return plan
            plans.put(key, plan)
            if loose and is_resizable(plan):
                plans.put(loose, plan)
    fast_path.remember(plan, x, weight, extras, options, out, below_op)
    return plan
