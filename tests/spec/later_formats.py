"""Formats that the project does not ship, each as one record, with the arithmetic of real ones."""

import torch
import torch.nn.functional as F

from gemm_router.spec.formats.codecs import block_max, spread
from gemm_router.spec.formats.record import WHOLE, Format, Option, Part
from gemm_router.spec.formats.tables import NF4

F32 = (torch.float32,)


def pack(numbers, bits):
    """A row's numbers one after another, the low bits first."""
    stream = (numbers.int()[..., None] >> torch.arange(bits, device=numbers.device) & 1).flatten(-2)
    octets = F.pad(stream, (0, -stream.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (octets << torch.arange(8, device=numbers.device)).sum(-1).to(torch.uint8)


def unpack(packed, bits, count):
    stream = (packed[..., None] >> torch.arange(8, device=packed.device) & 1).flatten(-2)
    fields = stream[..., : count * bits].unflatten(-1, (count, bits))
    return (fields << torch.arange(bits, device=packed.device)).sum(-1)


def wide(part, span, like):
    """Each number of the part at the `span` columns of `like` that it covers."""
    return spread(part.to(like.dtype), (1, span), like.shape)


def rounded(values, step, least, most):
    return (values / step).nan_to_num(0, 0, 0).round().clamp(least, most)


def nearest_nf4(units):
    table = torch.tensor(NF4, device=units.device)
    return pack(torch.bucketize(units.nan_to_num(0).contiguous(), table[:-1] + table.diff() / 2), 4)


def nf4_units(parts, shape, dtype):
    codes = unpack(parts["codes"], 4, shape[-1])
    return torch.tensor(NF4, device=codes.device).to(dtype)[codes]


def nested_scales(parts, dtype):
    scales = parts["scales"].to(dtype)
    return scales * wide(parts["outer"], 4, scales) + parts["offset"].to(dtype)


def encode_nested(values, target):
    needed = block_max(values.abs(), target.block)
    offset = needed.amin(-1, keepdim=True)
    outer = block_max(needed - offset, (1, 4)) / 254
    scales = rounded(needed - offset, wide(outer, 4, needed), 0, 254).to(torch.uint8)
    parts = {"scales": scales, "outer": outer, "offset": offset}
    return parts | {"codes": nearest_nf4(values / wide(nested_scales(parts, F32[0]), 64, values))}


def decode_nested(parts, block, shape, dtype):
    return nf4_units(parts, shape, dtype) * spread(nested_scales(parts, dtype), block, shape)


def encode_tiled(values, target):
    gains = block_max(values.abs(), (1, WHOLE))
    units = (values / gains).nan_to_num(0)
    scales = block_max(units.abs(), target.block) / 3.5
    codes = rounded(units + 3.5 * (step := spread(scales, target.block, values.shape)), step, 0, 7)
    parts = {"codes": pack(codes, 3), "scales": scales, "gains": gains}
    if "divisors" in target.parts:
        parts |= {"scales": 4 * scales, "divisors": torch.full_like(scales, 4, dtype=torch.uint8)}
    return parts


def decode_tiled(parts, block, shape, dtype):
    codes = unpack(parts["codes"], 3, shape[-1]).to(dtype) - 3.5
    scales = parts["scales"].to(dtype) / parts.get("divisors", 1)
    return codes * spread(scales, block, shape) * parts["gains"]


LATER = {
    "nf4_nested": Format(
        parts={
            "codes": Part("nf4", span=1, bits=4),
            "scales": Part("uint8", limit=255),
            "outer": Part("float", F32, span=256),
            "offset": Part("float", F32, span=WHOLE),
        },
        blocks=((1, 64),),
        largest=1,
        encode=encode_nested,
        decode=decode_nested,
    ),
    # Invented: its blocks span rows and its gains do not, and a row may end in two spare codes.
    "tiled3": Format(
        parts={
            "codes": Part("uint3", span=1, bits=3),
            "scales": Part("float", F32),
            "gains": Part("float", F32, span=WHOLE),
            "divisors": Part("uint8", default=1),
        },
        blocks=((128, 128), (1, 128)),
        options={"divided": Option({False: None, True: "divisors"})},
        largest=3.5,
        encode=encode_tiled,
        decode=decode_tiled,
    ),
}
