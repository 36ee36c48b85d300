"""Runs a kernel on random operands and compares its whole output with the reference."""

import math
from collections.abc import Hashable

import torch

from gemm_router.backend import Kernel
from gemm_router.check.operands import Operands, Segment, Source
from gemm_router.check.reference import Expected, effective_x, reference
from gemm_router.quant.qtensor import CHUNK_VALUES, QTensor
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.problem import Problem

# The reference computes these rows, fewer where N is large, and every other row repeats one.
_FEWEST_ROWS, _MOST_ROWS = 6, 24
_GUARD, _GUARD_VALUE = 256, -4096.0  # elements on each side of the output
_BAND = [_GUARD_VALUE] * _GUARD
_HUGE = 2.0**100  # with terms this large, part of a sum may overflow where the whole would not
_FAINT = 2.0**-6  # a sum smaller than this would hide behind the bias

Known = dict[Segment, Expected]
# What earlier checks with one weight expected. Operands are seeded, so rivals can share it.
References = dict[Hashable, Known]


class Mismatch(AssertionError):
    """A kernel's result is wrong."""


def run_guarded(kernel: Kernel, source: Source, operands: Operands) -> torch.Tensor:
    """The kernel's output, written into NaNs between two guard bands."""
    shape = source.problem.out_shape
    memory = source.empty(math.prod(shape) + 2 * _GUARD, source.problem.out_dtype).fill_(
        _GUARD_VALUE
    )
    out = memory[_GUARD:-_GUARD].view(shape).fill_(torch.nan)
    kernel(out, operands.x, operands.weight, operands.extras)
    for side, band in (("before", memory[:_GUARD]), ("past", memory[-_GUARD:])):
        if band.tolist() != _BAND:
            raise Mismatch(f"it wrote {side} its output")
    return out


def bits_of(t: torch.Tensor) -> bytes:
    """Its values, in a form that compares NaNs too, and far faster than `torch.equal` does."""
    flat = t.detach().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return flat.view(torch.uint8).numpy().tobytes()


def allocating(kernel: Kernel) -> Kernel:
    """Has a kernel that `allocates` make its own output, and copies that into the one given."""

    def run(out: torch.Tensor, x: object, weight: object, extras: Extras) -> None:
        made = kernel(None, x, weight, extras)
        if not (
            isinstance(made, torch.Tensor)
            and (made.shape, made.dtype, made.device) == (out.shape, out.dtype, out.device)
            and made.is_contiguous()
            and not made.storage_offset()
        ):
            raise Mismatch("given no output, it did not return a new contiguous one")
        out.copy_(made)

    return run


def _compare_rows(
    got: torch.Tensor, expected: Expected, twin: torch.Tensor, first_row: int
) -> None:
    value, bound = expected.value[twin], expected.tolerance[twin]
    in_range = value.abs() + bound < torch.finfo(got.dtype).max  # false for NaN too
    wrong = in_range & ~((got.cpu().double() - value).abs() <= bound)
    if wrong.any():
        row, column = wrong.nonzero()[0].tolist()
        raise Mismatch(
            f"row {first_row + row}, column {column} is {float(got[row, column]):.6g}, not "
            f"{float(value[row, column]):.6g} ± {float(bound[row, column]):.2g}"
        )


def may_overflow(expected: Expected) -> bool:
    """Whether the weight is so large, or holds such NaNs, that no output is wrong."""
    return not expected.spread.amax() < _HUGE


def shows_faults(expected: Expected) -> bool:
    """Whether nearly every column's sum has a size at which a fault in it would be seen."""
    spread = expected.spread.amax(0)
    seen = (spread > _FAINT) & (spread < 1 / _FAINT**2)
    return bool(seen.sum() >= 0.99 * len(seen))


def check_spare_rows(problem: Problem, segments: list[Segment], out: torch.Tensor) -> None:
    """Raise `Mismatch` unless a grouped product's rows past the last offset are zero."""
    if problem.form == "grouped" and out[segments[-1].stop :].ne(0).any():
        raise Mismatch("rows past the last offset are not zero")


def compare(
    problem: Problem,
    operands: Operands,
    out: torch.Tensor,
    known: Known | None = None,
) -> bool:
    """Raise `Mismatch` if `out` is wrong. Returns whether the weight could show a fault."""
    _, weight, extras, segments, twin = operands
    out, x = out.reshape(len(twin), -1), None
    telling, known = True, {} if known is None else known
    for segment in segments:
        group, start, stop, distinct = segment
        if segment not in known:
            x = effective_x(problem, operands.x, weight, extras) if x is None else x
            rows = slice(start, start + distinct)
            known[segment] = reference(problem, x, weight, extras, group, rows)
        expected = known[segment]
        if may_overflow(expected):
            return False
        step = max(1, CHUNK_VALUES // out.shape[1])
        for first in range(start, stop, step):
            rows = slice(first, min(stop, first + step))
            _compare_rows(out[rows], expected, twin[rows] - start, first)
        telling &= shows_faults(expected)
    check_spare_rows(problem, segments, out)
    if (
        telling
        and problem.form == "batched"
        and len(segments) < problem.groups
        and out.isnan().any()
    ):
        telling = False  # in an entry that was not compared, so the weight may be the cause
    return telling


@torch.no_grad()
def verify(
    kernel: Kernel,
    problem: Problem,
    weight: torch.Tensor | QTensor | None = None,
    references: References | None = None,
) -> None:
    """Raise `Mismatch` unless the kernel is right.

    It uses `weight`, to spare the memory of another. Where that proves nothing, as zeros and NaNs
    do, it goes on with a random one.
    """
    # With few rows, a second call shows what the first one's activation flattened.
    gains = (1.0, -3.0) if problem.activation is not None and problem.m < 4 else (1.0,)
    source = Source(problem, seed=0)
    chosen = source.weight() if weight is None else weight
    distinct = min(max(CHUNK_VALUES // problem.n, _FEWEST_ROWS), _MOST_ROWS)
    for gain in gains:
        operands = Source(problem, seed=1).operands(chosen, distinct, gain)
        out = run_guarded(kernel, source, operands)
        key = (problem, weight is None, gain)
        known = None if references is None else references.setdefault(key, {})
        if not compare(problem, operands, out, known):
            if weight is not None:
                return verify(kernel, problem, None, references)
            if out.isnan().any():
                raise Mismatch("it left NaN in its output")
    return None
