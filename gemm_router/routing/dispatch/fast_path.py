"""Finds a repeated call's plan without building its key, in C, where that was compiled.

Describing tensors in Python is most of a small call's cost. So `_fast_path.c` files each plan under
a cheap outline of the call, with a guard. That holds the key's static fields, and in place of the
tensors' descriptions one of Dynamo's `TensorGuards`, which compares them in C++. A guard is never
less exact than the key, and only ever holds a plan that the key led to.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.key import Call, Options, Readings, ambient, is_freed, readings
from gemm_router.routing.lru import LRU
from gemm_router.routing.plan.plan import Plan
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.problem import MAX_ALIGNMENT
from gemm_router.torch_internals import UNWATCHED, tensor_guard

_native: Any
try:
    from gemm_router.routing.dispatch import _fast_path as _native
except ImportError:  # there was no compiler
    _native = None

_GUARDS_EACH = 8  # under one outline, for calls that differ in options, dtypes and the like
guards: LRU[tuple[object, ...]] = LRU()


def _call(call: Callable[[], object]) -> tuple[object, tuple[object, ...]]:
    if type(call) is functools.partial and not call.keywords:
        return call.func, call.args
    return call, ()


def _calls(readings: Readings) -> tuple[object, ...]:
    return tuple([(_call(read), value) for read, value in readings])


def _bind() -> Any:
    if _native is None:
        return (lambda *_: None,) * 4
    sample = torch.empty(0, device="cpu")
    names = ("numel", "data_ptr", "storage_offset")
    methods = [(sample, getattr(type(sample), name), getattr(sample, name)) for name in names]
    known = QTensor, Extras._later_fields, is_freed, MAX_ALIGNMENT
    return _native.bind(_calls(UNWATCHED), guards, *known, *methods)


# Each gives None whenever it is in doubt. `_fast_path.c` has their arguments.
hit: Callable[[Any, Any, Extras, Options], torch.Tensor | None]
hit_lists: Callable[[Any, Any, Extras, tuple[Options, object, object]], torch.Tensor | None]
find: Callable[[Any, Any, Extras, Options, Any, bool], Plan | None]
hit, hit_lists, find, _outline = _bind()


def remember(
    plan: Plan, x: Any, weight: Any, extras: Extras, options: Options, out: Any, below_op: bool
) -> None:
    """Let `hit` and `find` serve the calls that are like this one."""
    # A guard knows only the least alignment, so it cannot serve a plan that realigns some operands.
    needed = MAX_ALIGNMENT if plan.call.settings.batch_invariant else plan.alignment
    if min(info.alignment for _, info in plan.call.tensors()) >= needed:
        request = x, weight, extras, options, out, below_op
        _file(request, plan.call, plan, plan.allocate, plan.run)


def remember_run(
    request: tuple[Any, ...], like: Call, allocate: Callable[[], object], run: Callable[..., None]
) -> None:
    """Let `hit` serve its four arguments with `run`, under the ambient state of another call."""
    _file((*request, None, False), like, None, allocate, run)


def _file(
    request: tuple[Any, ...],
    call: Call,
    plan: Plan | None,
    allocate: Callable[[], object],
    run: Callable[..., object],
) -> None:
    if not (outlined := _outline(*request)):
        return
    (outline, tensors), (*_, options, _, below_op) = outlined, request
    state = ambient(tensors[0])  # a setting may have changed since the key was made
    if state != call[-len(state) :] or not (fits := tensor_guard(tensors)):
        return
    reads = readings(tensors[0], state)
    if not below_op:  # there, the caller has seen to gradients
        reads = (*reads, (torch.is_grad_enabled, torch.is_grad_enabled()))
    bits = functools.reduce(operator.or_, [t.data_ptr() for t in tensors], MAX_ALIGNMENT)
    guard = _native.make_guard(
        options, _calls(reads), fits, bits & -bits, plan, _call(allocate), (run, ())
    )
    guards.put(outline, (guard, *(guards.get(outline) or ())[: _GUARDS_EACH - 1]))
