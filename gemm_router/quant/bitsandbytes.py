"""Reads one layer that bitsandbytes saved: NF4, FP4, or the weight of LLM.int8()."""

import math
from typing import Literal

import torch

from gemm_router.errors import summary
from gemm_router.quant.entries import FLOATS, Entries, Layer, expanded
from gemm_router.spec.formats import FORMATS, count_blocks, numbers

_STORAGE = (torch.uint8, torch.int8, torch.float64, *FLOATS)  # FSDP wants the bytes typed as floats


def _eight_bit(entries: Entries) -> Layer:
    codes = entries.matrix("weight", torch.int8)
    if "weight_format" in entries and entries.take("weight_format", torch.uint8).any():
        raise entries.fault("weight_format says that the codes are in a GPU's tiles, not in rows")
    largest = entries.scales("SCB", *FLOATS)
    if largest.shape != codes.shape[:-1]:
        raise entries.fault(f"SCB has shape {list(largest.shape)}, not {list(codes.shape[:-1])}")
    return entries.build("int8", {"codes": codes, "scales": largest.float()[..., None] / 127})


def _vector(entries: Entries, name: str, count: int, dtype: torch.dtype) -> torch.Tensor:
    t = entries.take(name, dtype, shape=(count,))
    if not t.isfinite().all():
        raise entries.fault(f"{name} holds a value that is not finite")
    return t


def _four_bit(entries: Entries, name: str) -> Layer:
    from pydantic import BaseModel, FiniteFloat, PositiveInt

    class State(BaseModel, extra="forbid"):
        quant_type: Literal["nf4", "fp4"]
        blocksize: PositiveInt
        dtype: str
        shape: tuple[PositiveInt, PositiveInt]
        nested_blocksize: PositiveInt | None = None
        nested_dtype: Literal["float32"] = "float32"
        nested_offset: FiniteFloat = 0

    key = f"weight.quant_state.bitsandbytes__{name}"
    text = bytes(entries.take(key, torch.uint8).flatten().tolist())
    try:
        state = State.model_validate_json(text)
    except ValueError as error:
        raise entries.fault(f"{key} is damaged: {summary(error)}") from None
    stored_table = _vector(entries, "weight.quant_map", 16, torch.float32)
    table = stored_table.new_tensor(FORMATS[name].table)
    if state.quant_type != name or not torch.allclose(stored_table, table, rtol=0, atol=1e-6):
        raise entries.fault(f"weight.quant_map, or the quant_type in {key}, is not {name}")

    (n, k), size = state.shape, state.blocksize
    stored, needed = entries.take("weight", *_STORAGE), count_blocks(n * k, 2)
    if stored.numel() != count_blocks(needed, stored.itemsize):
        raise entries.fault(f"weight has {stored.nbytes} bytes, and {[n, k]} values take {needed}")
    pairs = stored.reshape(-1).view(torch.uint8)[:needed]
    codes = pairs << 4 | pairs >> 4  # it has the even element in the high nibble

    blocks = count_blocks(n * k, size)
    if (run := state.nested_blocksize) is None:
        scales = _vector(entries, "weight.absmax", blocks, torch.float32)
    else:  # double quantization
        inner = _vector(entries, "weight.absmax", blocks, torch.uint8)
        outer = _vector(entries, "weight.nested_absmax", count_blocks(blocks, run), torch.float32)
        values = _vector(entries, "weight.nested_quant_map", 256, torch.float32)[inner.int()]
        scales = values * _spread(outer, run, blocks) + state.nested_offset

    # Its blocks run on from one row into the next, so a group is what both divide into.
    group = math.gcd(size, k, 128)
    if (1, group) not in FORMATS[name].blocks:
        values = table[numbers.unpack_nibbles(codes, n * k).int()]
        return expanded(values.mul_(_spread(scales, size, n * k)).view(n, k))
    scales = _spread(scales, size // group, n * k // group).view(n, -1)
    return entries.build(name, {"codes": codes.view(n, -1), "scales": scales})


def _spread(t: torch.Tensor, times: int, count: int) -> torch.Tensor:
    return t.repeat_interleave(min(times, count))[:count]


def read(entries: Entries) -> Layer:
    """Its entries' names begin with `weight.`, except for `SCB` and `weight_format`."""
    for name in ("nf4", "fp4"):
        if f"weight.quant_state.bitsandbytes__{name}" in entries:
            return _four_bit(entries, name)
    if "weight.absmax" in entries:
        raise entries.fault("the entry 'weight.quant_state.bitsandbytes__nf4' or fp4 is missing")
    return _eight_bit(entries)
