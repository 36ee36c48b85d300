"""`gemm-router tune`."""

import contextlib
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from gemm_router.check.operands import Source
from gemm_router.cli import models
from gemm_router.cli import shapes as reading
from gemm_router.cli.cache import print_races, writable_store
from gemm_router.cli.options import (
    Backends,
    DeviceName,
    Ep,
    Files,
    Json,
    Layer,
    ModelName,
    Sizes,
    Tp,
    layer_options,
)
from gemm_router.cli.request import require_present
from gemm_router.device import probe
from gemm_router.errors import InvalidRequest, Unsupported, announce
from gemm_router.ops.autotune import autotune
from gemm_router.ops.explain import call_of
from gemm_router.ops.pack import pack
from gemm_router.quant.layouts import PLAIN_LAYOUT
from gemm_router.routing.call.derive import derive
from gemm_router.routing.key import Call
from gemm_router.routing.planner import make_plan
from gemm_router.routing.ranking.layouts import stored_races
from gemm_router.routing.ranking.rank import rank
from gemm_router.settings import current
from gemm_router.spec.problem import Problem
from gemm_router.tuning.entries import Entry
from gemm_router.tuning.family import WeightFamily
from gemm_router.tuning.workload import random_weight

Threads = Annotated[
    int | None, typer.Option(min=1, max=4096, help="On a CPU. The default is the recorded number.")
]


def call_for(problem: Problem, weight: Any, backends: list[str] | None = None) -> tuple[Call, Any]:
    """The key of a call that poses the problem, and its weight."""
    x, weight, extras, *_ = Source(problem, seed=0).operands(weight, distinct=1)
    options = {name: getattr(problem, name) for name in ("activation", "act_quant", "out_dtype")}
    call = call_of(x, weight, backend=backends or None, **options, **extras._asdict())
    return call._replace(precision=problem.precision), weight


def _weight_for(shape: reading.Shape, backends: list[str] | None) -> Any:
    """As it was recorded, unless that layout refuses it. The rest are packed as a layer's are."""
    problem = shape.problem
    if not shape.packs:
        with contextlib.suppress(Unsupported):
            return random_weight(problem)
    plain = replace(problem, weight=problem.weight._replace(layout=PLAIN_LAYOUT.name))
    weight, named = random_weight(plain), backends or None
    return pack(weight, backend=named, activation=problem.activation, act_quant=problem.act_quant)


def _by_weight(shape: reading.Shape) -> tuple[str, int]:
    p = shape.problem
    return str((p.weight, shape.packs, p.activation, p.act_quant)), p.m


def _tune(
    shapes: list[reading.Shape], backends: list[str] | None, threads: int | None
) -> list[Entry]:
    """Each shape's races. Neighbours that have the same weight share it."""
    races: list[Entry | None] = []
    usual, held = torch.get_num_threads(), None
    try:
        for number, shape in enumerate(shapes, 1):
            problem = shape.problem
            torch.set_num_threads(threads or shape.threads or usual)
            family = WeightFamily.of(problem, None)
            kind = (problem.weight, problem.alignment, problem.device, shape.packs and family)
            if held is None or held[0] != kind:
                held = None  # two large weights may not fit
                held = kind, _weight_for(shape, backends)
            call, weight = call_for(problem, held[1], backends)
            posed = derive(call)
            announce(f"{number} of {len(shapes)}: {posed}")
            make_plan(call, weight)
            races.append(rank(call, posed).race)
            if shape.packs:
                races.append(next(stored_races(call, family, None), None))
            del weight
    finally:
        torch.set_num_threads(usual)
    return list({race.key: race for race in races if race}.values())


@layer_options()
def command(
    sizes: Sizes = None,
    files: Files = None,
    *,
    layer: Layer,
    model: ModelName = None,
    tp: Tp = None,
    ep: Ep = None,
    backend: Backends = None,
    device: DeviceName = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Time every eligible layout and tactic for some products, and store the winners."""
    place = None if device is None else probe(device)
    if place:
        require_present(place)
    if current().batch_invariant:
        raise InvalidRequest("the batch_invariant setting is on, and tuning could not keep it")
    shapes = reading.given(sizes, files, layer, backend, place, models.named(model, tp, ep))
    shapes = sorted(dict.fromkeys(shapes), key=_by_weight)

    store = writable_store()
    with autotune(), torch.no_grad():
        races = _tune(shapes, backend, threads)
        store.save()  # here a full disk is a failure, and not only a warning
    print_races(races, store.path, json)
