"""What this process has learned of each tactic and pass, by building and checking it."""

from collections.abc import Hashable
from dataclasses import replace

from gemm_router.routing.choices import Choice
from gemm_router.routing.lru import LIMIT, LRU
from gemm_router.spec.problem import Problem

# Whatever these forget is found again by the next check.
_checked: LRU[bool] = LRU(4 * LIMIT)
_built: LRU[bool] = LRU(4 * LIMIT)
_faults: LRU[str] = LRU(4 * LIMIT)
_baselines: LRU[tuple[Choice, ...]] = LRU()
_ENOUGH_ROWS = 4  # a baseline with more only costs more
_MOST_BASELINES = 32


def _key(choice: Choice, any_m: bool = False) -> Hashable:
    """One check of a pass covers every M."""
    p, passes = choice.problem, (choice.quantize_pass, choice.epilogue_pass, choice.is_pass)
    family = p.family_at_any_m if any_m or choice.is_pass else p.family
    return choice.entry.serial, choice.tactic.name, passes, family


def is_checked(choice: Choice) -> bool:
    """Whether it passed the check for this family."""
    return bool(_checked.get(_key(choice)))


def is_warm(choice: Choice, verify: bool) -> bool:
    """Whether it was built, and with `verify` checked, for this problem at some M."""
    checked = _built.get(_key(choice, any_m=True))
    return checked is not None and (checked or not verify)


def fault(choice: Choice) -> str | None:
    """Why it was set aside for this family, if it was."""
    return _faults.get(_key(choice)) if _faults else None


def record_success(choice: Choice, checked: bool) -> None:
    """Note that it was built, and perhaps checked."""
    if checked:
        _checked.put(_key(choice), True)
    _built.put(_key(choice, any_m=True), checked or is_warm(choice, True))


def record_fault(choice: Choice, reason: str) -> None:
    """Note why it is set aside."""
    _faults.put(_key(choice), reason)


def _shape_key(weight: Hashable, problem: Problem) -> Hashable:
    """A baseline gets operands of its own, so only the weight must lie as it did."""
    x = problem.x._replace(shape=(), scale_shape=(), global_shape=(), strides=())
    return weight, replace(problem, x=x, alignment=1)


def baselines(weight: Hashable, problem: Problem) -> tuple[Choice, ...]:
    """The choices that have passed for this product at some M. `weight` is as the call has it."""
    return _baselines.get(_shape_key(weight, problem)) or ()


def record_baseline(weight: Hashable, choice: Choice) -> None:
    """Note that other sizes and tactics may be compared with it."""
    known, m = baselines(weight, choice.problem), choice.problem.m
    sizes = [c.problem.m for c in known if (c.entry, str(c)) == (choice.entry, str(choice))]
    if not any(size == m or _ENOUGH_ROWS <= size < m for size in sizes):
        _baselines.put(_shape_key(weight, choice.problem), (*known[-_MOST_BASELINES:], choice))
