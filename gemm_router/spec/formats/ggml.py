"""The encoder and decoder of the formats that hold ggml's types: code x scale + minimum.

`codes` has the low four bits of each code. Wider codes have the rest in `high`, one 32-bit word a
block. A format with no `mins` subtracts the middle code first. In the K formats, a block's scale
and minimum are signed bytes, and `super_scales` and `super_mins` multiply those of 256 values.
"""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F

from gemm_router.spec.formats import codecs, numbers
from gemm_router.spec.formats.record import Block, Parts, Target

SUPER_BLOCK = 256
_LARGEST_HALF = torch.finfo(torch.float16).max


def split_codes(codes: torch.Tensor, bits: int) -> Parts:
    """The parts that hold these uint8 codes.

    The high bits of a block's value 8s + 2j + i are field 2s + i of byte j of its word. So a shift
    of that word lines them up with the even or the odd nibbles of any word of `codes`.
    """
    if bits == 4:
        return {"codes": numbers.pack_nibbles(codes)}
    extra = bits - 4
    top = F.pad(codes >> 4, (0, -codes.shape[-1] % (32 // extra)))
    pairs = top.reshape(-1).view(torch.int16)
    words = (pairs | pairs >> 8 - extra).to(torch.uint8).view(torch.int32)
    steps = words.view(*top.shape[:-1], top.shape[-1] * extra // 32, 4 // extra).unbind(-1)
    high = steps[0].clone()
    for s, step in enumerate(steps[1:], 1):
        high |= step << 2 * extra * s
    return {"codes": numbers.pack_nibbles(codes & 15), "high": high}


def _join_codes(parts: Mapping[str, torch.Tensor], bits: int, k: int) -> torch.Tensor:
    codes, extra = numbers.unpack_nibbles(parts["codes"], k), bits - 4
    if not extra:
        return codes
    steps = torch.stack([parts["high"] >> 2 * extra * s for s in range(4 // extra)], -1).flatten(-2)
    pairs = (steps & ((1 << 2 * extra) - 1) * 0x01010101).view(torch.uint8).to(torch.int16)
    fields = (pairs << 4 | pairs << 12 - extra) & ((1 << extra) - 1) * 0x1010
    return codes | fields.view(torch.uint8)[..., :k]


def _per_block(
    parts: Mapping[str, torch.Tensor], name: str, block: Block, dtype: torch.dtype
) -> torch.Tensor:
    """Each block's scale or minimum. The product of the two levels is exact in float32."""
    if f"super_{name}" not in parts:
        return parts[name].to(dtype)
    inner, outer = parts[name].view(torch.int8), parts[f"super_{name}"].to(dtype)
    return inner * codecs.spread(outer, (1, SUPER_BLOCK // block[1]), inner.shape)


def _stored(name: str, wanted: torch.Tensor, block: Block, two_levels: bool) -> Parts:
    if not two_levels:
        return {name: wanted.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()}
    span = (1, SUPER_BLOCK // block[1])
    # Half of float16's least step rounds a subnormal up, so that the largest block is not clipped.
    outer = (codecs.block_max(wanted.abs(), span) / 127 + 2.0**-25).clamp(max=_LARGEST_HALF).half()
    inner = codecs.divide(wanted, codecs.spread(outer.float(), span, wanted.shape))
    inner = (inner.abs().ceil().clamp(max=127) * inner.sign()).to(torch.int8)
    return {name: inner.view(torch.uint8), f"super_{name}": outer}


def encode(bits: int, names: Collection[str], values: torch.Tensor, target: Target) -> Parts:
    """Rounds to the nearest code. It does not search for better scales, as llama.cpp does."""
    block, middle, parts = target.block, 1 << bits - 1, {}

    def keep(name: str, wanted: torch.Tensor) -> torch.Tensor:
        """Store those, and give what each value then has."""
        parts.update(_stored(name, wanted, block, f"super_{name}" in names))
        return codecs.spread(_per_block(parts, name, block, torch.float32), block, values.shape)

    depth = codecs.block_max(-values, block)
    if "mins" in names:
        values = values - keep("mins", -depth)
        units = codecs.divide(
            values, keep("scales", codecs.block_max(values, block) / (2 * middle - 1))
        )
    else:  # the scale's sign gives the largest magnitude the side that has one more code
        height = codecs.block_max(values, block)
        extreme = torch.where(depth >= height, depth, -height)
        units = codecs.divide(values, keep("scales", extreme / middle)).round() + middle
    codes = units.round().nan_to_num(0.0).clamp(0, 2 * middle - 1).to(torch.uint8)
    return split_codes(codes, bits) | parts


def steps(
    parts: Mapping[str, torch.Tensor], block: Block, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Each value's scale."""
    return codecs.spread(_per_block(parts, "scales", block, dtype), block, shape)


def decode(
    bits: int,
    parts: Mapping[str, torch.Tensor],
    block: Block,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The values."""
    k, codes = shape[-1], _join_codes(parts, bits, shape[-1])
    if "mins" not in parts:
        codes = codes.view(torch.int8) - (1 << bits - 1)
    scales = _per_block(parts, "scales", block, dtype)
    values = F.pad(codes, (0, -k % block[1])).to(dtype).reshape(*scales.shape, block[1])
    values.mul_(scales[..., None])
    if "mins" in parts:
        values.add_(_per_block(parts, "mins", block, dtype)[..., None])
    return values.flatten(-2)[..., :k].contiguous()
