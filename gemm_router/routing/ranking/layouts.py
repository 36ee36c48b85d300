"""Which layout would run a weight best: a stored winner, or else by priority."""

from collections.abc import Iterator

import torch

from gemm_router.backend import Backend
from gemm_router.device import Device, probe
from gemm_router.quant.layouts import PLAIN_LAYOUT, SWIZZLED_LAYOUT, Layout
from gemm_router.registry import registry
from gemm_router.routing.call.derive import derive
from gemm_router.routing.choices import Choice
from gemm_router.routing.key import Call, Options, QTensorInfo, TensorInfo
from gemm_router.routing.ranking.rank import rank
from gemm_router.routing.ranking.tuned import (
    admits,
    closest_first,
    is_tunable,
    limits_of,
    measures,
    promoted,
)
from gemm_router.routing.trust.permission import may_run
from gemm_router.spec.activations import DGLU, output_columns
from gemm_router.spec.formats import DENSE, DENSE_NAMES, Operand, can_swizzle, wrapped
from gemm_router.spec.problem import MAX_ALIGNMENT, dense_strides
from gemm_router.tuning.entries import LayoutRace, Timing
from gemm_router.tuning.family import WeightFamily
from gemm_router.tuning.store import store_for

USUAL_M = 16  # at which priorities are compared, without a hint
FALLBACK = 2  # the highest priority of a tactic that only emulates
_TORCH = 50  # that of torch's own kernels. Those above were measured faster, and those below not.


def usual_dtype(weight: Operand, bias: torch.dtype | None = None) -> torch.dtype:
    """That of the `x` which a weight most likely gets."""
    half = torch.float16 in (weight.scale_dtype, bias)
    return DENSE.get(weight.format, torch.float16 if half else torch.bfloat16)


def with_rows(call: Call, m: int, dtype: torch.dtype | None = None) -> Call:
    """A call of `m` rows that keeps only what `gr.pack` is told."""
    assert isinstance(call.weight, QTensorInfo)
    (*experts, n, k), dtype = call.weight.operand.shape, dtype or usual_dtype(call.weight.operand)
    activation, act_quant, _, backend = call.options
    if isinstance(call.x, QTensorInfo):
        act_quant = call.x.operand.format

    def blank(*shape: int, dtype: torch.dtype = dtype) -> TensorInfo:
        return TensorInfo(shape, dense_strides(shape), dtype, call.device, MAX_ALIGNMENT, False)

    return call._replace(
        x=blank(m, k),
        bias=None,
        alpha=False,
        offsets=blank(*experts, dtype=torch.int32) if experts else None,
        row_scale=None,
        residual=None,
        saved=blank(m, output_columns(activation, n)) if isinstance(activation, DGLU) else None,
        out=None,
        options=Options(activation, act_quant, None, backend),
        precision=call.precision if dtype == torch.float32 else None,
    )


def offered(call: Call) -> list[Layout]:
    """Every layout but the plain one that the call's weight might go into."""
    assert isinstance(call.weight, QTensorInfo)
    swizzles = can_swizzle(call.weight.operand)
    return list(dict.fromkeys(registry.layouts() + [SWIZZLED_LAYOUT] * swizzles))


def reads(backend: Backend, layout: Layout) -> bool:
    """Whether it takes the layout as it lies, and does not only unpack whatever it is given."""
    named = f"layout:{layout}" in backend.features
    return layout is PLAIN_LAYOUT or layout in backend.layouts or named


def _usable(
    call: Call, layout: Layout, device: Device | None, floor: float, tries: bool
) -> list[Choice]:
    """Its readers from the best that may run down to `floor`. Only that one's trial is held."""
    place, entries = device or probe(call.device), registry.entries().values()
    if all(e.is_known_to_refuse(place) for e in entries if e.backend and reads(e.backend, layout)):
        return []  # as most layouts are for other devices, and each ranking takes a millisecond
    call = call.in_layout(layout.name)
    ranking, settings = rank(call, derive(call, device), tuned=False), call.in_force
    readers = (choice for choice in ranking.down_to(floor) if reads(choice.backend, layout))
    best = next((c for c in readers if may_run(c, settings, tries).granted), None)
    rest = [c for c in ranking.so_far if best and floor <= c.standing <= best.standing]
    return [c for c in rest if reads(c.backend, layout) and may_run(c, settings).granted]


def _merit(usable: list[Choice]) -> tuple[int, int, int]:
    """The band of its priority, then its backends, since several leave the choice open."""
    best = max(choice.tactic.priority for choice in usable)
    backends = {choice.entry for choice in usable if choice.tactic.priority > FALLBACK}
    return (best > _TORCH) + (best >= _TORCH), len(backends), best


def by_priority(
    call: Call, device: Device | None = None, tries: bool = False
) -> dict[Layout, list[Choice]]:
    """The layouts that would run the call at least as well as the plain one, and last that one.

    The best is first, and each has its usable tactics. With `tries`, it holds the trials that
    decide this.
    """
    # No trial is held for the plain layout: a weight that goes into another would not need it.
    plain = _usable(call, PLAIN_LAYOUT, device, 0, False)
    floor = max((max(choice.tactic.priority, FALLBACK + 1) for choice in plain), default=0)
    usable = {layout: _usable(call, layout, device, floor, tries) for layout in offered(call)}
    better = sorted(filter(usable.get, usable), key=lambda one: _merit(usable[one]), reverse=True)
    return {layout: usable[layout] for layout in better} | {PLAIN_LAYOUT: plain}


def stored_races(call: Call, family: WeightFamily, device: Device | None) -> Iterator[LayoutRace]:
    """Those that hold for the call. One says nothing against a default that it kept out."""
    for race in closest_first(store_for(call.settings).layouts.get(family, []), call):
        if race.limits == limits_of(call):
            yield race
        else:
            default = next(iter(by_priority(with_rows(call, race.rows[0]), device).values()))
            if all(admits(race.limits, choice) for choice in default[:1]):
                yield race


def _still_runs(call: Call, timing: Timing, device: Device | None, tries: bool) -> bool:
    choices = rank(call, derive(call, device), tuned=False).of(timing.backend)
    same = [promoted(choice) for choice in choices if measures(timing, choice)]
    return any(may_run(choice, call.in_force, tries).granted for choice in same)


def layout_winner(
    race: LayoutRace, call: Call, device: Device | None, tries: bool
) -> Layout | None:
    """The race's best layout that has a tactic now, if its times are still true."""
    layouts = {layout.name: layout for layout in (PLAIN_LAYOUT, *offered(call))}
    for one in (race.winner, *race.others):
        if layout := layouts.get(one.layout):
            calls = [with_rows(call, m).in_layout(layout.name) for m in race.rows]
            timed = zip(calls, one.fastest, strict=True)
            if all(_still_runs(at, timing, device, tries) for at, timing in timed):
                return layout
            if any(_usable(at, layout, device, FALLBACK + 1, False) for at in calls):
                return None  # its other tactics, or their new versions, may beat those behind it
    return None


def best_layouts(
    call: Call, m: int | None, device: Device | None = None, tries: bool = False
) -> Iterator[Layout]:
    """Those to try, the best first. `m` is the hint, and a race without one serves any."""
    problem = derive(call, device)
    if is_tunable(call, problem):
        families = dict.fromkeys(WeightFamily.of(problem, hint) for hint in (m, None))
        races = (race for family in families for race in stored_races(call, family, device))
        if winner := next(
            filter(None, (layout_winner(r, call, device, tries) for r in races)), None
        ):
            yield winner
    yield from by_priority(call, device, tries)


def serves(call: Call, layout: Layout, dtype: torch.dtype | None, device: Device | None) -> bool:
    """Whether a layout that suits the call still has a kernel once `x` has that dtype."""
    assert isinstance(call.weight, QTensorInfo) and isinstance(call.x, TensorInfo)
    if dtype is None or dtype == call.x.dtype or not call.weight.operand.quantized:
        return True
    call = call._replace(
        x=call.x._replace(dtype=dtype), saved=call.saved and call.saved._replace(dtype=dtype)
    )
    return layout is PLAIN_LAYOUT or bool(_usable(call, layout, device, FALLBACK + 1, False))


def as_packed(call: Call, device: Device | None = None) -> Call:
    """The call that would follow `gr.pack`. Its M is a hint only where that was raced."""
    weight = call.weight
    if isinstance(weight, TensorInfo) and weight.dtype in DENSE_NAMES:
        call = call._replace(weight=QTensorInfo(wrapped(weight.dtype, weight.shape), (weight,)))
    problem = derive(call, device)  # refuses a bad request as it was given
    if 0 in problem.weight.shape:
        return call
    usual = with_rows(call, USUAL_M)
    layouts = best_layouts(usual, problem.m, device)
    best = next(one for one in layouts if serves(usual, one, problem.dtype, device))
    return call.in_layout(best.name)
