"""Runs each kind of layer at every size of batch while it loads, so that no request waits.

A kernel is tried, built and checked the first time that it runs for each range of M, and an
engine's own warm-up reaches only a few of those ranges.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable

import torch

import gemm_router as gr
from gemm_router.kit import bucket
from gemm_router_serving.engine import Engine


def sizes(tokens: int, rows_each: int = 1) -> list[int]:
    """The fewest and the most tokens in each range of M: another tactic may begin inside one."""
    ranges = itertools.groupby(range(1, tokens + 1), lambda count: bucket(count * rows_each))
    runs = [list(counts) for _, counts in ranges]
    return sorted({end for run in runs for end in (run[0], run[-1])})


def form_of(weight: torch.Tensor | gr.QTensor) -> Hashable:
    """What two weights share if they get the same kernels."""
    if not isinstance(weight, gr.QTensor):
        return weight.shape, weight.dtype
    parts = tuple((name, part.shape, part.dtype) for name, part in weight.parts.items())
    return weight.shape, weight.format, weight.layout.name, parts


def warm(
    engine: Engine, form: Hashable, counts: Iterable[int], run: Callable[[int], object]
) -> None:
    """Call `run` with each count of tokens, unless a layer of this form has been run."""
    if form not in engine.warmed:
        with torch.no_grad():
            for count in counts:
                run(count)
        engine.warmed.add(form)
