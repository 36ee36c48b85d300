"""NaN and infinity in a row of `x` must stay in that row, and come out as the reference has them.

The conformance suite asks this. The first-use check does not, as it would double that one's time.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from gemm_router.backend import Kernel
from gemm_router.check.operands import Operands, Source
from gemm_router.check.reference import effective_x, reference
from gemm_router.check.verify import Known, Mismatch, bits_of, check_spare_rows, run_guarded
from gemm_router.spec.activations import DGLU, Activation
from gemm_router.spec.problem import Problem

_LIMIT_ERROR = 2.0**-4  # where an activation takes infinity to a number, and no tolerance follows


def spoiled(x: torch.Tensor, rows: Sequence[int]) -> Iterator[None]:
    """At each step, `x` holds a NaN or an infinity in some of the rows. It is restored after.

    They lie at a row's two ends, where a kernel that reads past its neighbour would meet them.
    """
    both = [(rows[len(rows) // 2], 0, torch.nan), (rows[len(rows) // 4], -1, torch.inf)]
    original, places = x.clone(), list(itertools.product(*map(range, x.shape[:-1])))
    for some in [both] if len(rows) > 3 else [both[:1], both[1:]]:
        for row, column, value in some:
            x[(*places[row], column)] = value
        yield
        x.copy_(original)


def _same(got: torch.Tensor, value: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Whether each result may stand for a value that is not finite."""
    if isinstance(activation, DGLU):  # a slope may round to zero, the reference's too
        return ~got.isfinite()
    return (got == value) | (got.isnan() & value.isnan())


def _compare(problem: Problem, operands: Operands, out: torch.Tensor, known: Known) -> None:
    _, weight, extras, segments, twin = operands
    x = functools.cache(lambda: effective_x(problem, operands.x, weight, extras))
    out = out.reshape(len(twin), -1)
    for segment in segments:
        group, start, stop, _ = segment
        if segment not in known:
            known[segment] = reference(problem, x(), weight, extras, group, slice(start, stop))
        value, bound, _ = known[segment]
        got = out[start:stop].cpu().double()
        bound = bound.where(bound.isfinite(), _LIMIT_ERROR * (1 + value.abs()))
        overflows = value.abs() + bound >= torch.finfo(out.dtype).max
        same = _same(got, value, problem.activation)
        right = torch.where(value.isfinite(), overflows | ((got - value).abs() <= bound), same)
        if not right.all():
            row, column = (~right).nonzero()[0].tolist()
            odd = x()[start + row][~x()[start + row].isfinite()]
            place = f"with {float(odd[0])} in its x" if len(odd) else "beside NaN or infinity"
            raise Mismatch(
                f"row {start + row}, column {column} is {float(got[row, column]):.6g}, not "
                f"{float(value[row, column]):.6g}, {place}"
            )
    check_spare_rows(problem, segments, out)


def check_non_finite(
    kernel: Kernel,
    source: Source,
    operands: Operands,
    earlier: dict[int, tuple[Known, set[bytes]]] | None = None,
) -> None:
    """Raise `Mismatch` unless the kernel keeps the rule. A quantized `x` is left alone.

    `earlier` keeps the references, and the outputs that passed, for the next kernel that is given
    the same operands.
    """
    earlier = {} if earlier is None else earlier
    if isinstance(operands.x, torch.Tensor):
        rows = [row for _, start, stop, _ in operands.segments for row in range(start, stop)]
        for step, _ in enumerate(spoiled(operands.x, rows)):
            out = run_guarded(kernel, source, operands)
            known, right = earlier.setdefault(step, ({}, set()))
            if (bits := bits_of(out)) not in right:
                _compare(source.problem, operands, out, known)
                right.add(bits)
