"""Formats whose 4-bit code picks one of sixteen values, which a scale multiplies."""

from collections.abc import Mapping

import torch

from gemm_router.spec.formats import codecs, numbers
from gemm_router.spec.formats.record import Block, Parts, Target

Table = tuple[float, ...]

# bitsandbytes' two types. Each value stands for the float32 nearest to it.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
FP4 = tuple(sign * size / 192 for sign in (1, -1) for size in (0, 1, 128, 192, 64, 96, 32, 48))


def _beside(like: torch.Tensor, values: Table) -> torch.Tensor:
    if like.is_cpu:
        return like.new_tensor(values, dtype=torch.float32)
    # A copy from the host would synchronise, which graph capture forbids.
    return torch.stack([like.new_full((), value, dtype=torch.float32) for value in values])


def encode(table: Table, values: torch.Tensor, target: Target) -> Parts:
    """The scale is a block's largest magnitude, and each code is the nearest."""
    scales = codecs.block_max(values.abs(), target.block)
    units = codecs.divide(values, codecs.spread(scales, target.block, values.shape))
    ascending = tuple(sorted(set(table)))
    levels = _beside(values, ascending)
    places = torch.bucketize(units.contiguous(), (levels[:-1] + levels[1:]) / 2)
    codes = _beside(values, tuple(map(table.index, ascending))).to(torch.uint8)[places]
    return {"codes": numbers.pack_nibbles(codes), "scales": scales}


def decode(
    table: Table,
    parts: Mapping[str, torch.Tensor],
    block: Block,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The values."""
    codes = numbers.unpack_nibbles(parts["codes"], shape[-1])
    values = _beside(codes, table).to(dtype).index_select(0, codes.flatten().int())
    return values.view(codes.shape).mul_(codecs.spread(parts["scales"].to(dtype), block, shape))
