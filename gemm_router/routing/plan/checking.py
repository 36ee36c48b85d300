"""The check of a product on its first use.

The first check of a weight shape reads the whole weight for the reference. What passes is kept as a
baseline: a tactic and a size, with no values. A later size or tactic only has to agree with a
baseline on the weight at hand. Only the reference can fail a kernel.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from gemm_router.backend import Kernel
from gemm_router.check import shrink
from gemm_router.check.operands import Source
from gemm_router.check.quick import check_output, from_kernel, from_reference
from gemm_router.check.reference import Weight
from gemm_router.check.sample import Sample
from gemm_router.check.verify import Mismatch, References, allocating, verify
from gemm_router.device import runtime
from gemm_router.errors import is_out_of_memory, raise_if_out_of_memory
from gemm_router.quant.qtensor import QTensor
from gemm_router.registry import registry
from gemm_router.routing.choices import LAST_RESORT, Choice, offers
from gemm_router.routing.key import Call
from gemm_router.routing.trust import history
from gemm_router.routing.trust.permission import may_run
from gemm_router.spec.problem import Problem

_SMALL_WEIGHT = 1 << 17  # values, up to which the reference costs no more than a second kernel
_LARGE_WEIGHT = 1 << 23  # past which each row of the reference counts
_SHORT_K = 256  # below which the tolerance of a column costs more than its sum
_MOST_ROWS, _FEWEST_ROWS = 8, 4  # that differ, for the reference
_BASELINE_ROWS = (1, 4)
_REFERENCE_ROWS = 32  # a call with this many costs about what the reference does
_RETRIES = 3  # for a kernel that was wrong once, since its fault may be a race


def like(choice: Choice, problem: Problem) -> Choice:
    """The same tactic for another problem if the backend has it ready, or else the one given."""
    if problem == choice.problem:
        return choice
    same = (c for c in offers(choice.entry, problem) if c.tactic.name == choice.tactic.name)
    return next((c for c in same if c.tactic.ready), choice)


def is_exempt(choice: Choice) -> bool:
    """On an accelerator torch is what the user would run anyway, under flags that are theirs."""
    return choice.entry.name == LAST_RESORT and not runtime(choice.problem.device.type).on_host


def _copy_of(weight: Weight, problem: Problem) -> Weight:
    if isinstance(weight, QTensor):
        return weight._map(torch.clone)
    return Source(problem, seed=0)._place(weight, weight.dtype, problem.weight.strides)


class Check:
    """One check of one choice, which has been built as `kernel`."""

    def __init__(
        self, call: Call, choice: Choice, kernel: Kernel, build: Callable[[Choice], Kernel]
    ) -> None:
        self.call, self._built, self._build = call, (choice, kernel), build
        self.choice = like(choice, shrink.with_small_call(choice.problem))
        self.problem = self.choice.problem
        self.is_small = self.problem.n * self.problem.k <= _SMALL_WEIGHT
        # Other sizes that share the reference, so that every later M has a cheap baseline.
        self._sizes = [] if self.is_small else [m for m in _BASELINE_ROWS if m != self.problem.m]

    def _kernel(self, choice: Choice) -> Kernel:
        kernel = self._built[1] if choice is self._built[0] else self._build(choice)
        return allocating(kernel) if choice.allocates and self.call.out is None else kernel

    def _calls(self, problem: Problem) -> int:
        """With one row, a second call shows what the first one's activation flattened."""
        return 2 if problem.activation is not None and problem.m == 1 else 1

    def _is_allowed(self, choice: Choice) -> bool:
        settings, name = self.call.in_force, choice.entry.name
        listed = name in (settings.backends or (name,)) and name not in settings.disable
        return listed and registry.entries().get(name) is choice.entry and not history.fault(choice)

    def _with_rows(self, choice: Choice, m: int) -> Choice | None:
        """The same tactic for `m` rows, or else the backend's best that needs no trial."""
        others = offers(choice.entry, choice.problem.with_rows(m))
        for other in sorted(others, key=lambda c: c.tactic.name != choice.tactic.name):
            permission = may_run(other, self.call.in_force)
            if other.tactic.ready and permission.granted and not permission.unproven:
                return other
        return None

    def _agrees_with_baseline(self, weight: Weight) -> bool:
        """Whether it gives what a kernel that has passed gives. If not, nobody is blamed yet."""
        p, passed = self.problem, history.baselines(self.call.weight, self.problem)

        def cost(choice: Choice) -> tuple[int, int, float]:
            """The size that is nearest to four rows without exceeding M, or else the smallest."""
            m = choice.problem.m
            return max(0, m - p.m), abs(m - _FEWEST_ROWS), -choice.standing

        known = min(filter(self._is_allowed, passed), key=cost, default=None)
        if known is None or known.problem.m > max(p.m, _REFERENCE_ROWS):
            return False
        try:
            count = min(max(known.problem.m, 2), p.m * self._calls(p), _MOST_ROWS)
            sample = Sample(p, weight, count)
            answer = from_kernel(sample, self._kernel(known), known.problem)
            kernel = self._kernel(self.choice)
            return answer.telling and check_output(sample, answer, kernel, p, self._calls(p))
        except Exception as error:
            raise_if_out_of_memory(error)
            return False

    def _against_reference(self, choice: Choice, weight: Weight, own: bool = False) -> bool:
        """Raise `Mismatch` if it is wrong. Returns whether the weight could show a fault."""
        p, kernel = choice.problem, self._kernel(choice)
        is_large = p.n * max(p.k, _SHORT_K) > _LARGE_WEIGHT
        most = _FEWEST_ROWS if is_large else _MOST_ROWS + _FEWEST_ROWS * (p.form == "grouped")
        sample = Sample(p, weight, min(most, max([p.m * self._calls(p), *self._sizes])))
        answer = from_reference(sample, rough=is_large)
        try:
            clean = check_output(sample, answer, kernel, p, self._calls(p))
        except Mismatch:
            if not is_large:
                raise
            answer = from_reference(sample)
            clean = check_output(sample, answer, kernel, p, self._calls(p))
        if own and not clean:
            raise Mismatch("it left NaN in its output")
        for m in list(self._sizes):
            try:
                few, calls = self._with_rows(choice, m), self._calls(p.with_rows(m))
                if few and check_output(sample, answer, self._kernel(few), few.problem, calls):
                    continue
            except Exception as error:  # it is judged at that size if a call ever has it
                raise_if_out_of_memory(error)
            self._sizes.remove(m)
        return answer.telling and clean

    def _on_steady_weight(
        self, weight: Weight, compare: Callable[[Choice, Weight, bool], bool]
    ) -> bool:
        """`compare`, but a mismatch counts only on a copy, which no other thread can be writing."""
        try:
            return compare(self.choice, weight, False)
        except Mismatch as error:
            mismatch = str(error)
        p = self.problem
        choice = like(self.choice, replace(p, weight=shrink.without_gaps(p.weight)))
        try:
            copy = _copy_of(weight, choice.problem)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            try:
                return compare(self.choice, weight, True)
            except Mismatch as again:  # the same value twice shows that the weight stood still
                raise again if str(again) == mismatch else error from None
        return all(compare(choice, copy, True) for _ in range(_RETRIES))

    def _in_full(self, weight: Weight, references: References) -> None:
        def compare(choice: Choice, values: Weight, again: bool) -> bool:
            verify(self._kernel(choice), choice.problem, values, None if again else references)
            return True

        self._sizes.clear()
        self._on_steady_weight(weight, compare)

    def _by_reference(self, weight: Weight) -> None:
        if not self._on_steady_weight(weight, lambda c, w, _: self._against_reference(c, w)):
            choice = like(self.choice, shrink.with_small_weight(self.problem))
            self._against_reference(choice, Source(choice.problem, seed=0).weight(), own=True)

    def run(self, weight: Weight, references: References | None = None) -> None:
        """Raise `Mismatch` unless it is right. With `references`, use the float64 reference."""
        weight = shrink.part_of(weight, self.problem.weight)
        if references is not None:
            self._in_full(weight, references)
        elif not self.is_small and self._agrees_with_baseline(weight):
            self._sizes.clear()
        else:
            self._by_reference(weight)
        others = [self._with_rows(self.choice, m) for m in self._sizes]
        for choice in [] if self.is_small else [self.choice, *filter(None, others)]:
            history.record_baseline(self.call.weight, choice)
            history.record_success(choice, True)
