"""Joins an expert layer's sort, products and sum into one native call."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch

import gemm_router as gr
from gemm_router_cpu import binding
from gemm_router_cpu.formats import FLOATS

_BEFORE_PARTS = 3  # the routing weights and the two biases


def bind(
    native: ModuleType,
    products: Sequence[tuple[gr.Problem, gr.Tactic, tuple[str, ...]]],
    top_k: int,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
) -> Callable[..., None]:
    """See `gr.Backend.build_moe`."""
    kernels, places, start = [], [], _BEFORE_PARTS
    for problem, tactic, given in products:
        kernels.append(binding.bind(native, problem, tactic.config))
        names = binding.part_names(problem)
        places.append(tuple(start + given.index(name) if name else -1 for name in names))
        start += len(given)
    ids, weights, out = dtypes
    run: Callable[..., None] = native.bind_moe(
        tuple(kernels), tuple(places), top_k, ids == torch.int64, FLOATS[weights], FLOATS[out]
    )
    return run
