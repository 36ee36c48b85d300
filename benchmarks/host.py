"""The router's own cost, on a product so small that nothing else shows."""

import copy
import statistics
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import gemm_router as gr

_CALLS, _ROUNDS, _LAYERS = 1000, 41, 20


def compare(
    name: str,
    ours: Callable[[], torch.Tensor],
    theirs: Callable[[], torch.Tensor],
    target: float,
    layers: int = 1,
) -> None:
    """Print a row of Markdown. The ratio is the median over rounds that time both."""
    torch.testing.assert_close(ours(), theirs(), rtol=0.03, atol=0.03)
    rounds = [
        [timeit.timeit(call, number=_CALLS // layers) / _CALLS * 1e6 for call in (ours, theirs)]
        for _ in range(_ROUNDS)
    ]
    mine, other = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"| {name} | {mine:.1f} | {other:.1f} | {ratio:.2f} | {target} |")


def run(dtype: torch.dtype) -> None:
    """Each comparison, at 1×32×32."""
    x, weight, bias = (
        torch.randn(shape).mul(0.3).to(dtype) for shape in ((1, 32), (32, 32), (32,))
    )
    layer = gr.Linear(weight, bias, activation=gr.SwiGLU())

    def eager() -> torch.Tensor:
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
        return F.silu(gate) * up

    compare(f"`route`, {dtype}", lambda: gr.route(x, weight), lambda: F.linear(x, weight), 1)
    with gr.settings(backends="torch"):  # the path that every dense product takes on a GPU
        assert gr.explain(x, weight).tactic == "native"
        name = f"`route` on `torch/native`, {dtype}"
        compare(name, lambda: gr.route(x, weight), lambda: F.linear(x, weight), 1.5)
    compare(f"`Linear` with bias and SwiGLU, {dtype}", lambda: layer(x), eager, 0.7)


@torch.no_grad()
def run_stack(quantize: str | None) -> None:
    """A layer's share of a stack, so that a compiled graph's guards count."""
    stock = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(_LAYERS)))
    for weight in stock.requires_grad_(False).parameters():
        weight.copy_(torch.eye(32).roll(1, 0))  # which every format holds exactly
    ours, x, kind = copy.deepcopy(stock), torch.randn(1, 32), quantize or "f32"
    gr.convert(ours, quantize)
    compare(f"`Linear`, {kind}", lambda: ours(x), lambda: stock(x), 1, _LAYERS)
    with torch.autocast("cpu"):
        compare(f"`Linear`, {kind}, autocast", lambda: ours(x), lambda: stock(x), 2, _LAYERS)
    mine, theirs = (torch.compile(one, fullgraph=True) for one in (ours, stock))
    compare(f"`Linear`, {kind}, compiled", lambda: mine(x), lambda: theirs(x), 2, _LAYERS)


if __name__ == "__main__":
    print("| Call | Ours, µs | torch, µs | Ratio | At most |\n|---|--:|--:|--:|--:|")
    for each in (torch.float32, torch.bfloat16):
        run(each)
    for format in (None, "int4"):
        run_stack(format)
