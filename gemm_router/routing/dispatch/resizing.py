"""Lets one plan serve batched products whose N or K keeps changing, if its tactic is `dynamic`."""

from collections.abc import Hashable

from gemm_router.routing.call.derive import derive, is_contiguous
from gemm_router.routing.call.validate import validate
from gemm_router.routing.key import Call, TensorInfo
from gemm_router.routing.plan.plan import Plan
from gemm_router.routing.ranking.tuned import races_for
from gemm_router.tuning.store import store_for


def loose_key(call: Call) -> Hashable | None:
    """What the calls that one such plan serves have in common, or None for any other call."""
    x, weight, settings = call.x, call.weight, call.settings
    if not (isinstance(x, TensorInfo) and isinstance(weight, TensorInfo)):
        return None
    if len(weight.shape) != 3 or call.offsets or 0 in x.shape + weight.shape:
        return None
    if settings.tuning or settings.record or settings.batch_invariant:
        return None
    fields: list[object] = [x.shape[:-1]]
    for value in call:
        if isinstance(value, TensorInfo):
            if not (value is x or value is weight or is_contiguous(value)):
                return None
            sizes = tuple([(size - 1).bit_length() for size in value.shape])
            fields.append((sizes, tuple([step == 1 for step in value.strides]), *value[2:]))
        else:
            fields.append(value)
    return tuple(fields)


def is_resizable(plan: Plan) -> bool:
    """A tuned winner is not, since it won at one size."""
    choice = plan.choice
    if choice is None or choice.passes or choice.tuned:
        return False
    return choice.tactic.dynamic and "strided" in choice.backend.features


def resize(plan: Plan, call: Call) -> Plan | None:
    """The plan for a call with the same loose key, unless that size has a tuning result."""
    out_shape = validate(call).out_shape
    if store_for(call.settings).families and races_for(call, derive(call)):
        return None
    return plan.resized(call, out_shape)
