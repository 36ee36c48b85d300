"""The encoder and decoder of formats whose value is a code times a scale."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from gemm_router.spec.formats import numbers
from gemm_router.spec.formats.record import WHOLE, Block, Part, Parts, Target, count_blocks


def block_max(values: torch.Tensor, block: Block) -> torch.Tensor:
    """The largest value in each block, and at least 0."""
    for dim, size in ((-1, block[1]), (-2, block[0])):
        if size != 1:
            count = count_blocks(values.shape[dim], size)
            size = max(1, values.shape[dim]) if size == WHOLE else size
            if short := count * size - values.shape[dim]:
                values = F.pad(values, (0, 0) * (-1 - dim) + (0, short))
            values = values.unflatten(dim, (count, size)).amax(dim)
    return values.clamp(min=0)


def _for_each_row(g_idx: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    index = g_idx.long().unsqueeze(-2) if g_idx.dim() < rows.dim() else g_idx.long()
    return index.expand(*rows.shape[:-1], -1)


def spread(
    per_block: torch.Tensor, block: Block, shape: tuple[int, ...], g_idx: torch.Tensor | None = None
) -> torch.Tensor:
    """Each block's value at each of its elements, in a form that broadcasts to `shape`."""
    if block[0] > 1:
        per_block = per_block.repeat_interleave(block[0], -2)[..., : shape[-2], :]
    if g_idx is not None:
        return per_block.gather(-1, _for_each_row(g_idx, per_block))
    if block[1] == WHOLE:
        return per_block
    return per_block[..., None].expand(*per_block.shape, block[1]).flatten(-2)[..., : shape[-1]]


def _paired(
    values: torch.Tensor, per_block: torch.Tensor, block: Block, g_idx: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A view of the values and what broadcasts to it, without a copy where the blocks allow."""
    if block[0] == 1 and g_idx is None and per_block.shape[-1] * block[1] == values.shape[-1]:
        return values.unflatten(-1, (per_block.shape[-1], block[1])), per_block[..., None]
    return values, spread(per_block, block, tuple(values.shape), g_idx)


def divide(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A zero scale belongs to a block of zeros, which must not become NaN."""
    return values / scale.masked_fill(scale == 0, torch.inf)


def _over(values: torch.Tensor, constant: float) -> torch.Tensor:
    """A true division. Given a Python number, GPUs multiply by its rounded reciprocal."""
    return values / torch.full((), constant, dtype=values.dtype, device=values.device)


def _scale_values(scale: Part, scales: torch.Tensor) -> torch.Tensor:
    if scale.type == "float":
        return scales.float()
    if scale.type == "e8m0":
        return numbers.from_e8m0(scales)
    return numbers.from_minifloat(scales, scale.type)


def encode(code: Part, top: float, scale: Part, values: torch.Tensor, target: Target) -> Parts:
    """Codes are rounded against the scales as they are stored. `top` is the largest code."""
    block, scale_dtype, wanted, given, groups = target
    shape, symmetric, g_idx = tuple(values.shape), "zeros" not in wanted, given.get("g_idx")

    def largest(of: torch.Tensor) -> torch.Tensor:
        if g_idx is None:
            return block_max(of, block)
        index = _for_each_row(g_idx, of)
        return of.new_zeros(*shape[:-1], groups).scatter_reduce(-1, index, of, "amax")

    parts: Parts = {}
    if "scales" in given:
        ideal = given["scales"]
    elif symmetric:
        ideal = _over(largest(values.abs()), top)
    else:
        depth = largest(-values)
        ideal = _over(largest(values), 15) + _over(depth, 15)
    if scale.type == "e4m3":
        scales = numbers.to_minifloat(divide(ideal, given["global_scale"]), "e4m3")
    elif scale.type == "e8m0":
        scales = numbers.to_e8m0(ideal)
    else:
        scales = ideal.to(scale_dtype)
    step = _scale_values(scale, scales) * given.get("global_scale", 1.0)
    units = divide(*_paired(values, step, block, g_idx)).reshape(shape)

    if code.type == "int8":
        codes = units.round_().nan_to_num_(0.0).clamp_(-127, 127).to(torch.int8)
    elif code.type == "int4":
        if symmetric:
            units.round_().add_(8)
        else:
            zeros = divide(depth, step).round().clamp(0, 15)
            parts["zeros"] = zeros.to(torch.uint8)
            torch.Tensor.add_(*_paired(units.round_(), zeros, block, g_idx))
        # A CPU converts floats to signed bytes several times faster than to unsigned ones.
        codes = units.clamp_(0, 15).to(torch.int8).view(torch.uint8)
    else:
        codes = numbers.to_minifloat(units, code.type)
    codes = numbers.pack_nibbles(codes) if code.bits == 4 else codes
    return {"codes": codes, "scales": scales} | parts


def global_scale(values: torch.Tensor, block: Block, global_range: float) -> torch.Tensor:
    """For each row or for each matrix."""
    return _over(block_max(values.abs(), block).float(), global_range)


def steps(
    scale: Part,
    parts: Mapping[str, torch.Tensor],
    block: Block,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Each value's scale, without the global one."""
    return spread(_scale_values(scale, parts["scales"]).to(dtype), block, shape, parts.get("g_idx"))


def decode(
    code: Part,
    scale: Part,
    parts: Mapping[str, torch.Tensor],
    block: Block,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The values."""
    codes = numbers.unpack_nibbles(parts["codes"], shape[-1]) if code.bits == 4 else parts["codes"]
    if code.type == "int4" and "zeros" not in parts:
        codes = codes.view(torch.int8) - 8
    whole_numbers = code.type in ("int4", "int8")
    values = (codes if whole_numbers else numbers.from_minifloat(codes, code.type)).to(dtype)
    g_idx, scales = parts.get("g_idx"), _scale_values(scale, parts["scales"]).to(dtype)
    if "zeros" in parts:
        torch.Tensor.sub_(*_paired(values, parts["zeros"].to(dtype), block, g_idx))
    torch.Tensor.mul_(*_paired(values, scales, block, g_idx))
    return values.mul_(parts["global_scale"].to(dtype)) if "global_scale" in parts else values
