"""`gemm-router compile`."""

import functools
import itertools
import multiprocessing
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
import typer

from gemm_router.backend import Backend
from gemm_router.cli import models
from gemm_router.cli import shapes as reading
from gemm_router.cli.options import (
    Backends,
    DeviceName,
    Ep,
    Files,
    Jobs,
    Json,
    Layer,
    ModelName,
    Sizes,
    Tp,
    layer_options,
)
from gemm_router.cli.output import print_json, print_table, print_text, progress_bar
from gemm_router.cli.request import available_backends
from gemm_router.device import Device, probe
from gemm_router.errors import InvalidRequest, Unsupported, summary
from gemm_router.kit import BuildError
from gemm_router.quant.layouts import known_layouts
from gemm_router.registry import Entry, entry_of, registry
from gemm_router.routing.choices import Choice, offers
from gemm_router.routing.plan.passes import suppliers
from gemm_router.routing.trust.trials import sendable
from gemm_router.settings import Settings, current, overridden
from gemm_router.spec.formats import ACT_QUANTS, FORMATS
from gemm_router.spec.problem import Problem
from gemm_router.testing.suite import in_each_layout

Every = Annotated[
    bool, typer.Option("--all-tactics", help="Also those that only tuning would choose.")
]

# With no shapes given: decoding, a small batch and a prefill, of a usual layer and of experts.
_ROWS = ("1", "16", "128", "4096")
_WIDTH = "4096"
_LAYERS = (
    Layer(),
    Layer(bias=True),
    Layer(activation="swiglu"),
    Layer(experts="8"),
    Layer(experts="8", activation="swiglu"),
)


class Task(NamedTuple):
    """A tactic for a problem, or a kind of pass."""

    backend: str
    what: str
    problem: Problem
    is_pass: bool = False


def _in_every_format(given: Layer) -> list[Layer]:
    dense = [given.dtype] if given.dtype else ["bf16", "f16"]
    layers = [given.in_format(name) for name in (*dense, *FORMATS)]
    if given.act_quant is None:
        layers += [replace(given.in_format(name), act_quant=name) for name in ACT_QUANTS]
    return layers


def _usual(given: Layer, device: Device) -> Iterator[Problem]:
    """The usual layers, with whatever options were given in place of their own."""
    weights = [given] if given.format else _in_every_format(given)
    for m, usual, weight in itertools.product(_ROWS, _LAYERS, weights):
        layer = replace(
            weight,
            bias=given.bias or usual.bias,
            activation=given.activation or usual.activation,
            experts=given.experts or usual.experts,
        )
        yield from (s.problem for s in reading.of_sizes((m, _WIDTH, _WIDTH), layer, None, device))


def _with_zeros(problem: Problem) -> Iterator[Problem]:
    """The command cannot say whether a weight has its optional parts, so it takes both."""
    yield problem
    weight = problem.weight
    if weight.quantized and set(weight.parts) < set(every := FORMATS[weight.format].parts):
        yield replace(problem, weight=weight._replace(parts=tuple(every)))


def _tasks(problem: Problem, entries: list[Entry], every: bool) -> Iterator[Task]:
    chosen: list[Choice] = []
    for entry in entries:
        for posed in in_each_layout(entry, problem):
            chosen += offers(entry, posed)[: None if every else 1]
    yield from (Task(c.entry.name, c.tactic.name, c.problem) for c in chosen)
    passes = [one for choice in chosen for one in choice.passes]
    if problem.form == "grouped" and problem.x.strides:
        narrow = problem.out_dtype == problem.dtype != torch.float32
        passes += [
            (kind, problem.contiguous()) for kind in ("sort", "sum", *["sum:narrow"] * narrow)
        ]
    for entry in suppliers(problem.device, current()):
        mine = [(kind, its) for kind, its in passes if entry.may_supply(kind, its)]
        yield from (Task(entry.name, kind, its, is_pass=True) for kind, its in mine)


def _compiles(task: Task) -> bool:
    method = "precompile_pass" if task.is_pass else "precompile"
    backend = registry.entries()[task.backend].backend
    return getattr(type(backend), method) is not getattr(Backend, method)


def _do(sent: str | Backend, settings: Settings, task: Task) -> tuple[str, str]:
    """Whether it is `ready`, was `refused` or has `failed`, and why."""
    entry = entry_of(sent)
    assert entry.backend is not None
    known_layouts.update({layout.name: layout for layout in entry.backend.layouts})
    try:
        with overridden(settings._asdict()):
            if task.is_pass:
                entry.backend.precompile_pass(task.what, task.problem)
            else:
                choice = next(c for c in offers(entry, task.problem) if c.tactic.name == task.what)
                entry.backend.precompile(choice.inner, choice.tactic)
    except Unsupported as error:  # an absent device's probe supposed that the compiler is here
        return "refused", summary(error)
    except Exception as error:
        return "failed", str(error) if isinstance(error, BuildError) else summary(error)
    return "ready", ""


def _run(tasks: list[Task], jobs: int) -> Iterable[tuple[str, str]]:
    sent = [sendable(registry.entries()[task.backend]) for task in tasks]
    work = (sent, itertools.repeat(current()), tasks)
    if jobs == 1 or len(tasks) < 2:
        yield from map(_do, *work)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_do, *work)
    finally:
        pool.shutdown(cancel_futures=True)


def _build(tasks: list[Task], jobs: int) -> list[dict[str, Any]]:
    """For each backend, how many of its tasks came to each result, and the first few reasons."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    with progress_bar("Compiling", len(tasks)) as advance:
        for task, (result, reason) in zip(tasks, _run(tasks, jobs), strict=True):
            if not (task.is_pass and result == "refused"):  # no backend has every kind
                counts[task.backend][result] += 1
                reasons[task.backend].update({reason: None} if reason else {})
            advance(1)
    return [
        {"backend": name}
        | {result: count[result] for result in ("ready", "refused", "failed")}
        | {"reason": "; ".join(list(reasons[name])[:3])}
        for name, count in sorted(counts.items())
    ]


@layer_options(without="plain")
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
    every: Every = False,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Fill the build cache, with no GPU needed. With no shapes, it takes usual layers."""
    if current().frozen:
        raise InvalidRequest("the frozen setting is on, so the cache cannot be written")
    folder = str(current().require_cache_path())
    found = probe(device)
    entries, missing = available_backends(backend, found)
    layer = replace(layer, plain=True)  # `_tasks` poses it in every layout
    if (named := models.named(model, tp, ep)) or sizes or files:
        shapes = reading.given(sizes, files, layer, None, found, named)
        problems = [shape.problem for shape in shapes]
    else:
        problems = list(_usual(layer, found))
    tasks_of = functools.partial(_tasks, entries=entries, every=every)
    posed = dict.fromkeys(one for problem in problems for one in _with_zeros(problem))
    tasks = list(filter(_compiles, dict.fromkeys(t for p in posed for t in tasks_of(p))))
    # Neighbours often need the same kernel, and every worker would wait for the one that builds it.
    random.Random(0).shuffle(tasks)

    rows = _build(tasks, jobs or os.cpu_count() or 1)
    if json:
        print_json({"device": str(found), "cache_dir": folder, "results": rows, "missing": missing})
    elif not rows:
        print_text(f"No backend has anything to compile for these products on {found}.")
    else:
        headers = ("Backend", "Ready", "Refused", "Failed", "Why")
        cells = [[str(value) for value in row.values()] for row in rows]
        print_table(f"Kernels for {found}, in {folder}", headers, cells)
    if bad := [row["backend"] for row in rows if row["failed"] or (backend and row["refused"])]:
        raise Unsupported(f"some kernels of {', '.join(bad)} were not built")
