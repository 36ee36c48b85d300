"""`gemm-router bench --model`."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from gemm_router.cli import plot as plotting
from gemm_router.cli.models import HEADERS, Model, Row
from gemm_router.cli.output import print_json, print_table, progress_bar
from gemm_router.cli.request import Request
from gemm_router.errors import InvalidRequest
from gemm_router.ops.explain import explain
from gemm_router.ops.pack import pack
from gemm_router.ops.route import route
from gemm_router.spec.epilogue import activate, row_groups
from gemm_router.tuning.timer import cold_copies, race

_MOST_VALUES = 1 << 31  # in x, the weight and the output together
_ROUTINGS = 7  # so that a few tokens do not meet the same, cached experts in each call


def _routings(request: Request, generator: torch.Generator) -> Iterator[torch.Tensor | None]:
    """Offsets that spread the rows evenly, over experts that differ from call to call."""
    if not request.experts:
        return itertools.repeat(None)
    counts = torch.bincount(torch.arange(request.m) % request.experts, minlength=request.experts)
    orders = [torch.randperm(request.experts, generator=generator) for _ in range(_ROUTINGS)]
    return itertools.cycle(
        [counts[o].cumsum(0).to(request.device.torch, torch.int32) for o in orders]
    )


def _contestants(row: Row) -> tuple[dict[str, Callable[[], object]], dict[str, Any]]:
    """The stock call and ours, and the kernel that ours has."""
    request, generator = row.request, torch.Generator("cpu").manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(request.device.torch, request.dtype)

    stack, options = (request.experts,) if request.experts else (), request.options
    x, bias = normal(request.m, request.k), normal(*stack, request.n) if request.bias else None
    dense = normal(request.n, request.k).mul_(request.k**-0.5).expand(*stack, -1, -1).contiguous()
    scale = normal(request.m).float() if request.row_scale else None
    weight = request.weight(dense)
    if not row.plain:
        hints = {name: options[name] for name in ("activation", "act_quant", "backend")}
        weight = pack(weight, x_dtype=request.dtype, **hints)
    theirs = cold_copies(dense.clone, dense.nbytes)
    ours = cold_copies(functools.partial(copy.deepcopy, weight), weight.nbytes)
    routings = _routings(request, generator)

    def stock() -> object:
        if (offsets := next(routings)) is None:
            return activate(F.linear(x, next(theirs), bias), options["activation"], None)
        y = F.grouped_mm(x, next(theirs).mT, offs=offsets)
        y = y if bias is None else y + bias[row_groups(offsets, len(y))]
        y = activate(y, options["activation"], None)
        return y if scale is None else y * scale[:, None]

    def routed(run: Callable[..., Any] = route) -> Any:
        return run(x, next(ours), bias, offsets=next(routings), row_scale=scale, **options)

    routed()  # checks the kernel
    found = routed(explain)
    return {"stock": stock, "ours": routed}, {"backend": found.backend, "tactic": found.tactic}


def _time(row: Row) -> dict[str, Any]:
    calls, kernel = _contestants(row)
    seconds = race(calls, row.request.device)
    return row.fields() | kernel | _times(seconds["ours"] * 1e6, seconds["stock"] * 1e6)


def _times(ours: float, stock: float) -> dict[str, float]:
    return {"microseconds": ours, "stock_microseconds": stock, "speedup": stock / ours}


def _per_token(results: list[dict[str, Any]], tokens: int) -> dict[str, float]:
    keys = ("microseconds", "stock_microseconds")
    return _times(*(sum(r["count"] * r[key] for r in results) / tokens for key in keys))


def _cells(times: dict[str, Any]) -> tuple[str, ...]:
    ours, stock = times["microseconds"], times["stock_microseconds"]
    return f"{ours:,.1f}", f"{stock:,.1f}", f"{times['speedup']:.2f}×"


def bench_model(model: Model, tables: dict[int, list[Row]], plot: Path | None, json: bool) -> None:
    """Time each distinct layer as the router would run it, beside torch's dense call."""
    every = [row for rows in tables.values() for row in rows]
    for row in every:
        one = row.request
        values = (one.m + (one.experts or 1) * one.n) * one.k + one.m * one.n
        if values > _MOST_VALUES:
            raise InvalidRequest(
                f"{row.name} holds {values:,} values, and bench takes {_MOST_VALUES:,}; "
                "time one rank's share, with --tp or --ep"
            )
    results: dict[int, list[dict[str, Any]]] = {tokens: [] for tokens in tables}
    with torch.no_grad(), progress_bar("Timing", len(every)) as advance:
        for tokens, rows in tables.items():
            for row in rows:
                results[tokens].append(_time(row))
                advance(1)

    totals = {tokens: _per_token(timed, tokens) for tokens, timed in results.items()}
    device = every[0].request.device
    if json:
        sizes = [{"tokens": m, "layers": results[m], "per_token": totals[m]} for m in results]
        threads = torch.get_num_threads()
        print_json({"model": model.name, "device": str(device), "threads": threads, "sizes": sizes})
    for tokens, rows in {} if json else tables.items():
        lines = [
            (*row.cells(), f"{r['backend']}/{r['tactic']}", *_cells(r))
            for row, r in zip(rows, results[tokens], strict=True)
        ]
        lines.append(("Total for a token", "", "", "", "", *_cells(totals[tokens])))
        headers = (*HEADERS, "Kernel", "µs", "Stock µs", "Speedup")
        print_table(f"{model} on {device}, M={tokens}", headers, lines, folds=False)
    if plot:
        panels = {
            f"M={m}: {totals[m]['speedup']:.2f}× as fast in all": [
                (
                    r["name"],
                    *(r["count"] * r[k] / m for k in ("microseconds", "stock_microseconds")),
                )
                for r in timed
            ]
            for m, timed in results.items()
        }
        plotting.draw_model(plot, f"{model} on {device}", panels)
