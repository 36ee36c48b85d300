"""Holds one backend to the reference, and to the promises that its tactics make."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Self

import torch

from gemm_router.backend import Backend
from gemm_router.check.non_finite import check_non_finite
from gemm_router.check.operands import Operands, Source
from gemm_router.check.passes import check_pass
from gemm_router.check.verify import Known, Mismatch, allocating, bits_of, compare, run_guarded
from gemm_router.device import Device, probe
from gemm_router.errors import Unsupported
from gemm_router.quant.layouts import PLAIN_LAYOUT, SWIZZLED_LAYOUT, known_layouts
from gemm_router.quant.qtensor import QTensor
from gemm_router.registry import Entry, entry_of
from gemm_router.routing.choices import Choice, ask, offers
from gemm_router.routing.plan.products import assemble
from gemm_router.spec.formats import PLAIN, Operand, can_swizzle
from gemm_router.spec.problem import Problem, dense_strides
from gemm_router.testing.cases import Case

_BY_ROW = ("row_scale", "residual", "saved")


def _input_bits(operands: Operands) -> list[bytes]:
    return [bits_of(t) for t in operands.tensors()]


def in_each_layout(entry: Entry, problem: Problem) -> Iterator[Problem]:
    """The problem, and for a plain weight the same in each layout that the backend may read."""
    assert entry.backend is not None
    yield problem
    if (of := problem.weight).layout == PLAIN:
        for layout in (*[SWIZZLED_LAYOUT] * can_swizzle(of), *entry.backend.layouts):
            known_layouts[layout.name] = layout
            packed = of._replace(layout=layout.name, parts=of.parts or ("data",), strides=())
            yield replace(problem, weight=packed)


def offered(entry: Entry, case: Case, problem: Problem) -> list[Choice]:
    """`offers`, for which a backend that raises anything but a refusal fails."""
    offer = ask(entry, problem)
    if offer.crash:
        raise Mismatch(f"{case}: {offer.crash}")
    return offer.choices


def choices(entry: Entry, case: Case, device: Device | torch.device | str) -> Iterator[Choice]:
    """Each way that the backend offers to run the case, in each layout that it names."""
    for problem in in_each_layout(entry, case.problem(device)):
        yield from offered(entry, case, problem)


def passes_of(problem: Problem) -> Iterator[tuple[str, Problem]]:
    """Each kind of pass that could serve the problem, with the problem that it would be given."""
    if problem.act_quant:
        yield "quantize", problem
        if problem.with_swizzled_x():
            yield "quantize:swizzled", problem.flattened()
    if problem.bare(problem.dtype).features != problem.features:
        yield "epilogue", problem
        if problem.out_dtype == problem.dtype != torch.float32:
            yield "epilogue:narrow", problem
    if problem.form == "grouped" and problem.features <= {"offsets", "out_dtype"}:
        yield "sort", problem.contiguous()
        yield "sum", problem.contiguous()
        if problem.out_dtype == problem.dtype != torch.float32:
            yield "sum:narrow", problem.contiguous()


def passes_for(entry: Entry, case: Case, device: Device) -> list[tuple[str, Problem]]:
    """Those of the case's passes that the backend may be asked for."""
    every = passes_of(case.problem(device)) if entry.has_passes else ()
    return [(kind, problem) for kind, problem in every if entry.may_supply(kind, problem)]


def _check_row_alone(choice: Choice, operands: Operands, out: torch.Tensor) -> None:
    """The last row that has a weight must have the same bits when it is the only one."""
    problem, (x, weight, extras, segments, _) = choice.problem, operands
    if not isinstance(x, torch.Tensor):
        return
    for_one = offers(choice.entry, problem.with_rows(1))
    alone = next((c for c in for_one if c.tactic.name == choice.tactic.name), None)
    if alone is None:
        raise Mismatch("it promises batch invariance, and is not offered for M=1")
    last = (slice(-1, None),) * (x.dim() - 1)
    if problem.form == "batched":
        last = (slice(None), last[1])
    elif extras.offsets is not None:
        group, _, stop, _ = segments[-1]
        ends = torch.arange(problem.groups, device=x.device) >= group
        last, extras = (slice(stop - 1, stop),), extras._replace(offsets=ends.int())

    def cut(t: torch.Tensor) -> torch.Tensor:
        return t[last].clone(memory_format=torch.contiguous_format)

    names = [name for name in _BY_ROW if getattr(extras, name) is not None]
    single = torch.empty_like(cut(out))
    mine = extras._replace(**{name: cut(getattr(extras, name)) for name in names})
    assemble(alone)(single, cut(x), weight, mine)
    if bits_of(single) != bits_of(out[last]):
        raise Mismatch("it promises batch invariance, and a row alone has other bits")


class Sample:
    """Seeded operands. It keeps their references, and the outputs that have matched those."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.source = Source(problem, seed)
        self.operands = self.source.operands(self.source.weight())
        self._bits = _input_bits(self.operands)
        self._forget()

    def _forget(self) -> None:
        self._expected: Known = {}
        self._right: set[bytes] = set()
        self.non_finite: dict[int, tuple[Known, set[bytes]]] = {}

    def packed(self, problem: Problem) -> Self:
        """The same operands in the problem's layout. If that loses nothing, they share the rest."""
        weight, other = self.operands.weight, copy.copy(self)
        plain = weight if isinstance(weight, QTensor) else QTensor._dense(weight)
        packed = plain._in_layout(known_layouts[problem.weight.layout])
        other.source, other.operands = Source(problem, 0), self.operands._replace(weight=packed)
        other._bits = _input_bits(other.operands)
        unpacked = packed._in_layout(PLAIN_LAYOUT).parts
        if any(bits_of(part) != bits_of(unpacked[name]) for name, part in plain.parts.items()):
            other._forget()
        return other

    def check(self, out: torch.Tensor) -> None:
        """Raise `Mismatch` if the output is wrong."""
        if (bits := bits_of(out)) not in self._right:
            compare(self.source.problem, self.operands, out, self._expected)
            if out.isnan().any():
                raise Mismatch("it left NaN in its output")
            self._right.add(bits)

    def check_unchanged(self) -> None:
        """Raise `Mismatch` if a kernel wrote to the operands."""
        if self._bits != _input_bits(self.operands):
            raise Mismatch("it changed an input")


Samples = Callable[[Problem, int], Sample]


def shared_samples(plain: Samples | None = None) -> Samples:
    """Lets the tactics and layouts of one case share samples, which cost far more than a kernel.

    `plain` gives those in the plain layout, where they are shared more widely still.
    """
    in_plain = plain or functools.cache(Sample)

    @functools.cache
    def sample(problem: Problem, seed: int) -> Sample:
        if (of := problem.weight).layout == PLAIN:
            return in_plain(problem, seed)
        dense = Operand(of.format, of.shape, strides=dense_strides(of.shape))
        weight = of._replace(layout=PLAIN) if of.quantized else dense
        return in_plain(replace(problem, weight=weight), seed).packed(problem)

    return sample


@torch.no_grad()
def run_choice(choice: Choice, samples: Samples = Sample) -> bool:
    """Raise `Mismatch` if the tactic is wrong. Returns False if packing or building refuses."""
    problem, kernel = choice.problem, None
    # A second set of operands, at new addresses, finds a kernel that kept anything of the first.
    for seed in (0, 1):
        try:
            sample = samples(problem, seed)
            kernel = kernel or assemble(choice)
        except Unsupported:
            return False
        source, operands = sample.source, sample.operands
        makes = choice.allocates and seed == 0
        out = run_guarded(allocating(kernel) if makes else kernel, source, operands)
        sample.check(out)
        sample.check_unchanged()
    assert kernel is not None
    if choice.tactic.deterministic and bits_of(out) != bits_of(
        run_guarded(kernel, source, operands)
    ):
        raise Mismatch("it promises determinism, and a second call gave other bits")
    if choice.tactic.batch_invariant and not choice.epilogue_pass:
        _check_row_alone(choice, operands, out)
    residual = operands.extras.residual
    in_place = "residual:in_place" in choice.backend.features and not choice.epilogue_pass
    if in_place and residual is not None and residual.dtype == out.dtype:
        shared = source.empty(out.numel(), out.dtype).view(out.shape).copy_(residual)
        kernel(shared, operands.x, operands.weight, operands.extras._replace(residual=shared))
        sample.check(shared)
    check_non_finite(kernel, source, operands, sample.non_finite)
    sample.check_unchanged()  # or the next tactic would be blamed
    return True


def run_choices(case: Case, some: Iterable[Choice]) -> list[str]:
    """`run_choice` for each, with errors that name the case. Returns those that ran."""
    ran, samples = [], shared_samples()
    for choice in some:
        label = f"{choice} on {choice.problem.weight.layout}"
        try:
            if run_choice(choice, samples):
                ran.append(label)
        except Mismatch as error:
            raise Mismatch(f"{label}, {case}: {error}") from None
    return ran


def run_case(
    backend: Backend | str,
    case: Case,
    device: torch.device | str = "cpu",
    tactic: str | None = None,
) -> list[str]:
    """Check each tactic and pass that the backend offers for the case, or only the tactic named.

    Returns those that ran. Raises `AssertionError` for a wrong one, and `gr.Unsupported` if the
    backend is not available on the device.
    """
    entry, found = entry_of(backend), probe(device)
    if not (status := entry.status(found)).available:
        raise Unsupported(status.reason)
    every = choices(entry, case, found)
    ran = run_choices(case, (c for c in every if tactic in (None, c.tactic.name)))
    assert entry.backend is not None
    for kind, problem in () if tactic else passes_for(entry, case, found):
        try:
            check_pass(entry.backend, kind, problem, non_finite=True)
            ran.append(f"{entry.name}'s {kind} pass")
        except Unsupported:
            continue
        except Mismatch as error:
            raise Mismatch(f"{entry.name}'s {kind} pass, {case}: {error}") from None
    return ran
