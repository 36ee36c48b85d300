"""`gr.pack` in an `autotune` block: races the layouts, unless the store has raced them all."""

import statistics
from collections.abc import Callable

import torch

from gemm_router.device import runtime
from gemm_router.errors import announce
from gemm_router.quant.layouts import PLAIN_LAYOUT, Layout
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing import counters
from gemm_router.routing.autotune.candidates import Candidates, lacks_memory, timed
from gemm_router.routing.autotune.tactics import open_run, tune
from gemm_router.routing.call.derive import derive
from gemm_router.routing.choices import Choice
from gemm_router.routing.key import Call
from gemm_router.routing.ranking.layouts import (
    FALLBACK,
    best_layouts,
    by_priority,
    layout_winner,
    offered,
    reads,
    stored_races,
    with_rows,
)
from gemm_router.routing.ranking.rank import rank
from gemm_router.routing.ranking.tuned import limits_of, measures
from gemm_router.spec.problem import Problem
from gemm_router.torch_internals import autocast_off
from gemm_router.tuning.contest import MARGIN
from gemm_router.tuning.entries import LayoutRace, LayoutTimings, Timing
from gemm_router.tuning.family import WeightFamily
from gemm_router.tuning.store import store_for

# The weight in a layout, and a call that has it. None where the layout cannot hold it.
Packer = Callable[[Layout], tuple[QTensor, Call] | None]

# The tokens of a decode step, and of a prefill.
_HOST_TOKENS, _ACCELERATOR_TOKENS = (1, 256), (8, 1024)
_MOST_EXPERTS = 8  # for each token, which is supposed to go to a quarter of a smaller stack


def _usual_rows(problem: Problem) -> tuple[int, ...]:
    tokens = _HOST_TOKENS if runtime(problem.device.type).on_host else _ACCELERATOR_TOKENS
    return tuple(count * min(_MOST_EXPERTS, -(-problem.groups // 4)) for count in tokens)


def _readers(call: Call, layout: Layout) -> list[Choice]:
    return [c for c in rank(call, derive(call), tuned=False).choices if reads(c.backend, layout)]


class _Packings:
    """A weight's candidates in each layout and at each M. It is packed when first wanted."""

    def __init__(self, call: Call, pack: Packer) -> None:
        self.call, self._pack = call, pack
        self._packed: dict[Layout, tuple[QTensor, Call] | None] = {}
        self._candidates: dict[tuple[Layout, int], Candidates] = {}
        self.starved: set[Layout] = set()  # those that there was no memory for

    def supposed(self, layout: Layout, m: int) -> list[Choice]:
        """Its readers, without packing anything."""
        return _readers(with_rows(self.call, m).in_layout(layout.name), layout)

    def holds(self, layout: Layout) -> bool:
        """Whether the weight went into the layout."""
        if layout not in self._packed:
            self._packed[layout] = None
            try:
                self._packed[layout] = self._pack(layout)
            except Exception as error:
                lacks_memory(f"layout {layout}", error)
                self.starved.add(layout)
        return self._packed[layout] is not None

    def at(self, layout: Layout, m: int) -> Candidates:
        """For a layout that `holds` the weight."""
        if (layout, m) not in self._candidates:
            packed = self._packed[layout]
            assert packed is not None
            call = with_rows(packed[1], m)
            self._candidates[layout, m] = Candidates(call, derive(call), packed[0])
        return self._candidates[layout, m]

    def runs_any(self, layout: Layout, m: int, wanted: Callable[[Choice], bool]) -> bool:
        """Whether one of the wanted readers can run, after any build, trial and check."""
        if not (any(map(wanted, self.supposed(layout, m))) and self.holds(layout)):
            return False
        at = self.at(layout, m)
        return any(at.kernel(c) for c in _readers(at.call, layout) if wanted(c))


def _stands(race: LayoutRace, packings: _Packings, layouts: list[Layout]) -> bool:
    """Whether it still has a winner, and has met every rival."""
    met = {one.layout: one.timings for one in (race.winner, *race.others)}

    def has_newcomer(layout: Layout, place: int) -> bool:
        known = met[layout.name][place] if layout.name in met else ()
        m = race.rows[place]
        return packings.runs_any(layout, m, lambda c: not any(measures(t, c) for t in known))

    def build(layout: Layout, m: int, timing: Timing) -> None:
        packings.runs_any(layout, m, lambda c: not c.tactic.ready and measures(timing, c))

    for layout in layouts:
        newcomers = (has_newcomer(layout, place) for place in range(len(race.rows)))
        # A layout that lacks a tactic at some M was left out, and would be again.
        if (any if layout.name in met else all)(newcomers):
            return False
        if layout.name == race.winner.layout:  # it may have come from another machine
            for m, timing in zip(race.rows, race.winner.fastest, strict=True):
                build(layout, m, timing)
    return layout_winner(race, packings.call, None, tries=True) is not None


def _time(packings: _Packings, layouts: list[Layout], rows: tuple[int, ...]) -> list[LayoutTimings]:
    """Those that ran at every M. The tactics of all layouts take turns in one race."""
    found: dict[str, list[tuple[Timing, ...]]] = {layout.name: [] for layout in layouts}
    for m in rows:
        each = [(layout, packings.at(layout, m)) for layout in layouts]
        results = timed([c for one, at in each for c in at.timers(_readers(at.call, one))])
        results.sort(key=lambda result: result[1].microseconds)
        for name, timings in found.items():
            timings.append(
                tuple(t for choice, t in results if choice.problem.weight.layout == name)
            )
    return [LayoutTimings(name, tuple(some)) for name, some in found.items() if all(some)]


def _best_first(results: list[LayoutTimings]) -> list[LayoutTimings]:
    """By their mean slowdown against the fastest at each M. They must come by priority."""
    times = {one: [timing.microseconds for timing in one.fastest] for one in results}
    leads = [min(column) for column in zip(*times.values(), strict=True)]
    scores = {
        one: statistics.fmean(t / lead for t, lead in zip(some, leads, strict=True))
        for one, some in times.items()
    }
    winner = next(one for one in results if scores[one] <= (1 + MARGIN) * min(scores.values()))
    return sorted(results, key=lambda one: (one is not winner, scores[one]))


def _report(race: LayoutRace) -> None:
    def told(one: LayoutTimings) -> str:
        return f"{one} {' and '.join(f'{t.microseconds:,.1f}' for t in one.fastest)} µs"

    sizes = " and ".join(map(str, race.rows))
    field = ", ".join(map(told, (race.winner, *race.others)))
    announce(f"tuned the layout of {race.problem}: {race.winner}; at M={sizes}, {field}")


def _new_race(
    family: WeightFamily, m: int | None, packings: _Packings
) -> tuple[LayoutRace, list[Candidates]] | None:
    """With its winner's candidates. None where a stored one stands, or nothing competes."""
    call = packings.call
    rows = (m,) if m else _usual_rows(derive(call))
    layouts = [
        layout
        for layout in dict.fromkeys([*by_priority(call), *offered(call)])
        if layout is PLAIN_LAYOUT
        or any(
            c.tactic.priority > FALLBACK for size in rows for c in packings.supposed(layout, size)
        )
    ]
    if len(layouts) < 2 or any(
        _stands(r, packings, layouts) for r in stored_races(call, family, None)
    ):
        return None
    in_use, layouts = next(best_layouts(call, m)), list(filter(packings.holds, layouts))
    if len(layouts) < 2 or in_use in packings.starved:
        return None
    results = _time(packings, layouts, rows)
    if not results or (
        in_use in layouts and any(packings.at(in_use, m).starved_the_tactic_in_use() for m in rows)
    ):
        return None
    winner, *others = _best_first(results)
    layout = next(layout for layout in layouts if layout.name == winner.layout)
    race = LayoutRace(family, rows, winner, tuple(others), limits_of(call))
    return race, [packings.at(layout, m) for m in rows]


def tune_layout(call: Call, m: int | None, pack: Packer) -> None:
    """Bring the store up to date for the call's weight. `m` is the hint."""
    problem = derive(call)
    host = runtime(problem.device.type)
    with host.activate(problem.device.index), host.allowing_syncs():
        if not (run := open_run(call, problem)):
            return
        family = WeightFamily.of(problem, m)
        subject = (call.settings.cache_dir, family, limits_of(call))
        if subject in run.settled:
            return
        with torch.no_grad(), autocast_off():
            try:
                found = _new_race(family, m, _Packings(call, pack))
            except Exception as error:
                lacks_memory(f"the layout of {family}", error)
                found = None
            if found:
                race, winners = found
                counters.events["race"] += 1
                _report(race)
                run.keep(store_for(call.settings), [race])
                for one in winners:  # the tactic that it won with may not be its default
                    tune(one.call, one.problem, one.weight)
        run.settled.add(subject)
        run.met.add(family)
