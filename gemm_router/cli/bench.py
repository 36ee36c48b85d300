"""`gemm-router bench`."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer

from gemm_router.cli import models
from gemm_router.cli import plot as plotting
from gemm_router.cli.bench_model import bench_model
from gemm_router.cli.options import (
    Backends,
    DeviceName,
    Ep,
    Json,
    Layer,
    ModelName,
    Size,
    Tp,
    layer_options,
)
from gemm_router.cli.output import print_json, print_table, progress_bar
from gemm_router.cli.request import Request, require_present, split_sizes
from gemm_router.device import probe
from gemm_router.errors import InvalidRequest
from gemm_router.ops.explain import explain, explain_call
from gemm_router.ops.pack import pack
from gemm_router.ops.route import route
from gemm_router.spec.epilogue import activate
from gemm_router.spec.formats import DENSE_NAMES
from gemm_router.tuning.timer import cold_copies, race

_ROUNDS = 5
_MOST_VALUES = 1 << 31  # in x, the weight and the output together


def _contestants(request: Request, plain: bool) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """A name, a tactic and a call for torch's own product, then for each eligible backend."""
    generator = torch.Generator("cpu").manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(request.device.torch, request.dtype)

    x, bias = normal(request.m, request.k), normal(request.n) if request.bias else None
    dense = normal(request.n, request.k).mul_(request.k**-0.5)
    weight, ring = request.weight(dense), cold_copies(dense.clone, dense.nbytes)
    activation = request.options["activation"]
    yield (
        "F.linear",
        DENSE_NAMES[request.dtype],
        lambda: activate(F.linear(x, next(ring), bias), activation, None),
    )

    def routed(weights: Iterator[Any], options: dict[str, Any]) -> object:
        return route(x, next(weights), bias, **options)

    # An ordinary call comes first. It holds any trial that is due, or says why nothing can run.
    route(x, weight, bias, **request.options)
    for name in dict.fromkeys(
        ranked.backend for ranked in explain(x, weight, bias, **request.options).ranking
    ):
        options: dict[str, Any] = request.options | {"backend": name}
        mine = weight if plain else pack(weight, m=request.m, **options)
        call = functools.partial(
            routed, cold_copies(functools.partial(copy.deepcopy, mine), mine.nbytes), options
        )
        call()  # checks the kernel
        yield name, str(explain(x, mine, bias, **options).tactic), call


@layer_options(without="experts")
def command(
    sizes: Size = None,
    *,
    layer: Layer,
    model: ModelName = None,
    tp: Tp = None,
    ep: Ep = None,
    backend: Backends = None,
    device: DeviceName = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the times: .png, .svg or .pdf.")
    ] = None,
    json: Json = False,
) -> None:
    """Time each eligible backend, or each layer of a model, beside torch's own dense call."""
    require_present(place := probe(device))
    if plot:
        plotting.check_target(plot)
    if named := models.named(model, tp, ep):
        bench_model(named, models.tables(named, sizes, layer, backend, place), plot, json)
        return
    request = Request.read(split_sizes(sizes or ()), layer, backend, place)
    problem = explain_call(request.call(plain=True), request.device).problem
    if (values := (problem.m + problem.n) * problem.k + problem.m * problem.n) > _MOST_VALUES:
        raise InvalidRequest(
            f"the operands hold {values:,} values, and bench takes {_MOST_VALUES:,}"
        )

    with torch.no_grad():
        with progress_bar("Packing and checking", None):
            contestants = list(_contestants(request, layer.plain))
        calls = {name: call for name, _, call in contestants}
        with progress_bar("Timing", _ROUNDS * len(calls)) as advance:
            seconds = race(calls, request.device, _ROUNDS, advance=lambda: advance(1))

    results: list[dict[str, Any]] = [
        {
            "backend": name,
            "tactic": tactic,
            "microseconds": seconds[name] * 1e6,
            "gflops": 2 * problem.m * problem.n * problem.k / seconds[name] / 1e9,
            "speedup": seconds["F.linear"] / seconds[name],
        }
        for name, tactic, _ in contestants
    ]
    if json:
        print_json(
            {"problem": str(problem), "threads": torch.get_num_threads(), "results": results}
        )
    else:
        rows = [
            (
                r["backend"],
                r["tactic"],
                f"{r['microseconds']:,.1f}",
                f"{r['gflops']:.1f}",
                f"{r['speedup']:.2f}×",
            )
            for r in results
        ]
        print_table(str(problem), ("Backend", "Tactic", "µs", "GFLOP/s", "Against F.linear"), rows)
    if plot:
        plotting.draw(
            plot,
            str(problem),
            {f"{r['backend']} ({r['tactic']})": r["microseconds"] for r in results},
        )
