"""`gr.moe`'s sort and sum. In torch they are a dozen operations, which a few tokens would feel."""

from collections.abc import Callable
from types import ModuleType

import torch

import gemm_router as gr
from gemm_router_cpu.formats import FLOATS


def sort(native: ModuleType, problem: gr.Problem) -> Callable[..., tuple[torch.Tensor, ...]]:
    """`run(x, ids, weights) -> (rows, offsets, scales, places)`."""
    m, k, experts = problem.m, problem.k, problem.groups

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows, offsets = x.new_empty(m, k), x.new_empty(experts, dtype=torch.int32)
        found = rows, offsets, x.new_empty(m, dtype=torch.float32), offsets.new_empty(ids.shape)
        addresses = tuple([t.data_ptr() for t in (x, ids, weights, *found)])
        sizes = (m, ids.shape[1], experts, k * x.itemsize)
        native.sort(
            addresses,
            sizes,
            ids.dtype == torch.int64,
            FLOATS[weights.dtype],
            torch.get_num_threads(),
        )
        return found

    return run


def add(native: ModuleType, problem: gr.Problem) -> Callable[..., None]:
    """`run(out, y, places)`."""
    n, dtype = problem.n, FLOATS[problem.out_dtype]

    def run(out: torch.Tensor, y: torch.Tensor, places: torch.Tensor) -> None:
        addresses = (y.data_ptr(), places.data_ptr(), out.data_ptr())
        native.sum(addresses, (*places.shape, n), dtype, torch.get_num_threads())

    return run


PASSES: dict[str, Callable[[ModuleType, gr.Problem], Callable[..., object]]] = {
    "sort": sort,
    "sum": add,
}
