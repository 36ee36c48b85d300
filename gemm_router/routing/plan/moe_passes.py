"""The passes around an expert layer's products, cached as plans are."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemm_router.check.passes import Pass
from gemm_router.device import probe, runtime
from gemm_router.errors import Unsupported
from gemm_router.routing.key import Key, ambient
from gemm_router.routing.lru import LRU
from gemm_router.routing.plan.passes import find_pass
from gemm_router.spec.experts import sort_slots, sum_slots
from gemm_router.spec.formats import DENSE_NAMES, Operand
from gemm_router.spec.problem import Problem


class Layer(NamedTuple):
    """All that a pass depends on. `ambient` is as the cache key has it."""

    kind: str
    slots: int
    experts: int
    width: int  # of the rows that it moves
    dtype: torch.dtype
    out_dtype: torch.dtype
    device: torch.device
    ambient: Key


def _sum_into(out: torch.Tensor, y: torch.Tensor, places: torch.Tensor) -> None:
    # A bag is added up in its own order, whatever the other tokens and the threads are.
    out.copy_(F.embedding_bag(places, y, mode="sum") if y.numel() else sum_slots(y, places))


def _problem(layer: Layer) -> Problem:
    name, width = DENSE_NAMES[layer.dtype], layer.width
    x = Operand(name, (layer.slots, width), strides=(width, 1))
    weight = Operand(name, (layer.experts, width, width), strides=(1, 1, 1))
    device, alignment = probe(layer.device), layer.dtype.itemsize
    return Problem(
        x, weight, layer.dtype, layer.out_dtype, device, "grouped", alignment=alignment
    ).contiguous()


_passes: LRU[Pass] = LRU()


def _find(layer: Layer) -> Pass:
    """A backend's pass where one has it, and else the definition."""
    if layer.slots * layer.experts * layer.width:
        with contextlib.suppress(Unsupported):
            run = find_pass(layer.kind, _problem(layer), layer.ambient[0])
            return runtime(layer.device.type).guarded(run, layer.device.index)
    if layer.kind == "sort":
        return functools.partial(sort_slots, experts=layer.experts)
    return _sum_into


def _pass(*fields: Any) -> Pass:
    """Of a `Layer`, which takes longer to make than a hit does."""
    if (found := _passes.get(fields)) is None:
        layer = Layer(*fields)
        host = runtime(layer.device.type)
        with host.activate(layer.device.index), host.allowing_syncs():
            found = _find(layer)
            if not host.capturing():  # there, one that is not yet checked has been left out
                _passes.put(layer, found)
    return found


def sort(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Any:
    """`sort_slots`, by the best pass. The rows and scales of skipped slots may be anything."""
    dtype = x.dtype
    run = _pass("sort", ids.numel(), experts, x.shape[1], dtype, dtype, x.device, ambient(ids))
    return run(x.contiguous(), ids.contiguous(), weights.contiguous())


def add(out: torch.Tensor, y: torch.Tensor, places: torch.Tensor, experts: int) -> None:
    """`sum_slots` likewise, into `out`. All three are contiguous, and new."""
    kind, (slots, width) = "sum" if y.dtype is torch.float32 else "sum:narrow", y.shape
    run = _pass(kind, slots, experts, width, y.dtype, out.dtype, y.device, ambient(places))
    run(out, y, places)
