"""A trial's problem, cut down so that its process needs no second copy of the user's weight.

K, the formats, the layouts, the order of strides and the alignment stay as they are.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gemm_router.check.operands import with_fewer
from gemm_router.check.shrink import with_small_call
from gemm_router.routing.choices import Choice, offers
from gemm_router.routing.plan.checking import like
from gemm_router.spec.formats import Operand
from gemm_router.spec.problem import Problem

_VALUES = 4 << 20  # of a weight that is small enough
_MATRICES = 4
_TILE = 256  # the smaller weight ends as raggedly, for any tile that divides this


def _cut(of: Operand, rows: int, matrices: int) -> Operand:
    small, strides = with_fewer(of, rows, matrices), list(of.strides)
    old_span = new_span = 1
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(of.strides)):
        if (gap := stride - old_span) >= 0:  # or else it is expanded, or overlaps
            strides[dim] = new_span + (gap and (gap % _TILE or _TILE))
            old_span, new_span = stride * of.shape[dim], strides[dim] * small.shape[dim]
    return small._replace(layout=of.layout, strides=tuple(strides))


def _doubling(first: int, whole: int, rest: int = 0) -> Iterator[int]:
    yield from itertools.takewhile(whole.__gt__, ((first << i) + rest for i in itertools.count()))
    yield whole


def _smaller(p: Problem) -> Iterator[Problem]:
    """The smallest first."""
    if p.groups * p.n * p.k <= _VALUES:
        return
    fewest = min(p.groups, _MATRICES)
    tiles = 1 << max(0, (_VALUES // (fewest * p.k * _TILE)).bit_length() - 1)
    sizes = [(n, fewest) for n in _doubling(tiles * _TILE, p.n, p.n % _TILE)]
    sizes += [(p.n, groups) for groups in _doubling(fewest, p.groups)][1:]
    for n, groups in sizes[:-1]:
        x = _cut(p.x, p.m, groups) if p.form == "batched" else p.x
        small = replace(p, x=x, weight=_cut(p.weight, n, groups))
        if p.form == "grouped" and groups < p.groups and not p.x.quantized:
            # Backends choose by the rows that each expert has.
            rows = small.with_rows(-(-p.m * groups // p.groups))
            yield replace(rows, x=rows.x._replace(strides=p.x.strides))
        yield small


def _has_the_config(choice: Choice, of: Choice) -> bool:
    try:
        return bool(choice.tactic.config == of.tactic.config)
    except Exception:  # it is the backend's own, and need not compare
        return False


def stand_ins(choice: Choice) -> Iterator[Choice]:
    """The same tactic, with the same passes, for ever larger problems. The last is its own.

    Those for which the backend also gives the tactic the same `config` come first.
    """

    def kernel_of(one: Choice) -> tuple[object, ...]:
        return one.tactic.name, one.tactic.ready, one.inner.features, one.inner.out_dtype

    offered = (c for problem in _smaller(choice.problem) for c in offers(choice.entry, problem))
    same = [c for c in offered if kernel_of(c) == kernel_of(choice)]
    same.sort(key=lambda one: not _has_the_config(one, choice))
    return (like(one, with_small_call(one.problem)) for one in (*same, choice))
