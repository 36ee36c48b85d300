"""Reads one layer of a quantized checkpoint. Codes move, and no value is rounded again."""

from collections.abc import Callable, Mapping

import torch

from gemm_router.errors import InvalidRequest, warn_once
from gemm_router.quant import bitsandbytes
from gemm_router.quant.entries import E4M3, E8M0, FLOATS, Entries, Layer, expanded
from gemm_router.spec.formats import FORMATS, Operand, Parts, count_blocks, numbers

_SCALES = (*FLOATS, E4M3, E8M0, torch.uint8)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns is


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _nibbles(words: torch.Tensor, count: int) -> torch.Tensor:
    return numbers.unpack_nibbles(_bytes(words), count)


def _guess_group_size(k: int, groups: int) -> int | None:
    """The size of equal groups. The shapes cannot rule out larger ones with a short last one."""
    if not groups or k % groups:
        return None
    size = k // groups
    rounder = 1 << (size - 1).bit_length()
    if rounder != size and count_blocks(k, rounder) == groups:
        warn_once(
            ("group_size", k, groups),
            f"{groups} groups over {k} columns are read as groups of {size}, which is wrong if "
            f"they are of {rounder} with a short last one; pass group_size= to from_checkpoint",
        )
    return size


def _grouped(entries: Entries, name: str, parts: Parts, k: int) -> Layer:
    """An integer layer. `g_idx` is kept only where no group size says the same."""
    g_idx, scales = parts.pop("g_idx", None), parts["scales"]
    if "zeros" in parts and (parts["zeros"] == (8 if name == "int4" else 128)).all():
        del parts["zeros"]
    groups = scales.shape[-1] if scales.dim() == parts["codes"].dim() else 1
    sizes = [size for size in (max(k, 1), 128, 64, 32) if count_blocks(k, size) == groups]
    size = None
    if g_idx is None and entries.group_size is not None:
        size = max(k, 1) if entries.group_size == -1 else min(entries.group_size, max(k, 1))
        if count_blocks(k, size) != groups:
            raise entries.fault(
                f"group_size={entries.group_size} makes {count_blocks(k, size)} groups of {k} "
                f"columns, and the scales are for {groups}"
            )
    elif g_idx is None and not sizes:
        size = _guess_group_size(k, groups)
    column = torch.arange(k, device=scales.device)
    if size is not None and size not in sizes:
        g_idx = column // size
    if g_idx is not None and not any((g_idx == column // size).all() for size in sizes):
        parts["g_idx"] = g_idx.clamp(-1, groups).int()
    if name == "int4" or "zeros" not in parts:
        return entries.build(name, parts, odd=name == "int4" and k % 2 == 1)
    zeros = parts.pop("zeros").float() - 128  # a code less its zero point may need nine bits
    operand, parts = entries.build(name, parts)
    if operand.block is None or zeros.numel() != parts["scales"].numel():
        raise entries.fault("the zero points do not fit the scales")
    parts["zeros"] = zeros.reshape(operand.scale_shape)
    return expanded(FORMATS[name].decode(parts, operand.block, operand.shape, torch.float32))


def _gptq(entries: Entries, stored_short_by: int) -> Layer:
    words = entries.matrix("qweight", torch.int32)
    scales = entries.matrix("scales", *FLOATS, scales=True)
    *stack, rows, n = words.shape
    stored = entries.take("qzeros", torch.int32)
    shapes = {bits: [*stack, scales.shape[-2], count_blocks(n * bits, 32)] for bits in (4, 8)}
    if list(stored.shape) == shapes[4]:
        bits, codes, zeros = 4, _bytes(words.mT), (_nibbles(stored, n) + stored_short_by) & 15
    elif list(stored.shape) == shapes[8]:
        bits, codes = 8, (_bytes(words.mT) ^ 0x80).view(torch.int8)
        zeros = _bytes(stored)[..., :n] + stored_short_by
    else:
        raise entries.fault(
            f"qzeros has shape {list(stored.shape)}, not {shapes[4]}, or {shapes[8]} at 8 bits"
        )
    parts, k = {"codes": codes, "scales": scales.mT, "zeros": zeros.mT}, 32 // bits * rows
    if "g_idx" in entries:
        parts["g_idx"] = entries.take("g_idx", torch.int32, torch.int64, shape=(*stack, k))
    return _grouped(entries, f"int{bits}", parts, k)


def _awq(entries: Entries) -> Layer:
    def columns(words: torch.Tensor) -> torch.Tensor:
        nibbles = _nibbles(words, 8 * words.shape[-1]).view(*words.shape, 8)
        return nibbles[..., _AWQ_NIBBLES].flatten(-2).mT

    words = entries.matrix("qweight", torch.int32)
    scales = entries.matrix("scales", *FLOATS, scales=True)
    *stack, k, width = words.shape
    zeros = entries.take("qzeros", torch.int32, shape=(*stack, scales.shape[-2], width))
    parts = {
        "codes": numbers.pack_nibbles(columns(words)),
        "scales": scales.mT,
        "zeros": columns(zeros),
    }
    return _grouped(entries, "int4", parts, k)


def _erases_codes(operand: Operand, parts: Parts) -> bool:
    """Whether a scale of zero stands over E4M3 codes that are not zero."""
    if operand.block is None or parts["scales"].is_meta or parts["scales"].all():
        return False
    erased = parts["scales"] == 0
    for dim, span in zip((-2, -1), operand.block, strict=True):
        if erased.shape[dim] > 1:
            erased = erased.repeat_interleave(span, dim).narrow(dim, 0, operand.shape[dim])
    return bool((parts["codes"] & 0x7F).bool().logical_and_(erased).any())


def _eight_bit(entries: Entries, codes: torch.Tensor, scales: torch.Tensor, rest: Parts) -> Layer:
    """INT8 or E4M3 codes. The scales' type and shape give the format."""
    *stack, n, k = codes.shape
    if scales.dim() == codes.dim() + 2 and scales.shape[-3] == scales.shape[-1] == 1:
        scales = scales[..., 0, :, 0]  # ModelOpt keeps a dimension for the inside of each block
    if stack and scales.shape == (*stack, 1):
        scales = scales[..., None]
    if codes.dtype == torch.int8:
        return _grouped(entries, "int8", {"codes": codes, "scales": scales} | rest, k)
    name = "fp8"
    if scales.dtype in (torch.uint8, E8M0):
        if scales.shape == (*stack, n, count_blocks(k, 32)):
            name = "mxfp8"
        else:
            scales = numbers.from_e8m0(scales.view(torch.uint8))
    if name == "fp8" and scales.dim() == codes.dim():
        blocks = (count_blocks(n, 128), count_blocks(k, 128))
        if scales.shape[-1] > 1 or (scales.shape[-2:] == blocks and blocks[0] > 1):
            name = "fp8_block"
    layer = entries.build(name, {"codes": codes, "scales": scales} | rest)
    if name != "mxfp8" and _erases_codes(*layer):
        raise entries.fault("a scale is zero, and its codes are not")
    return layer


def _four_bit_floats(
    entries: Entries, codes: torch.Tensor, scales: torch.Tensor, rest: Parts
) -> Layer:
    name = "nvfp4" if scales.dtype == E4M3 or "global_scale" in rest else "mxfp4"
    operand, parts = entries.build(name, {"codes": codes, "scales": scales} | rest)
    outer = parts.get("global_scale")
    if outer is not None and not outer.is_meta and not outer.all():
        used = (codes & 0x77).any(-1, keepdim=True).bool()
        if (used & (outer == 0)).any():
            raise entries.fault("weight_scale_2 is zero, and its codes are not")
    return operand, parts


def _packed_integers(
    entries: Entries, words: torch.Tensor, scales: torch.Tensor, rest: Parts
) -> Layer:
    """compressed-tensors' int32 words. Only `weight_shape` tells how many bits a value has."""
    shape = entries.take("weight_shape", torch.int64, torch.int32).flatten().tolist()
    k, (*stack, n, width) = shape[-1] if shape else 0, words.shape
    bits = next((b for b in (4, 8) if count_blocks(k * b, 32) == width), None)
    if bits is None or shape[-2:-1] != [n]:
        raise entries.fault(
            f"weight_shape is {shape}, which weight_packed holds at neither 4 bits nor 8"
        )
    codes = _bytes(words)[..., : count_blocks(k * bits, 8)]
    parts = {
        "codes": codes if bits == 4 else (codes ^ 0x80).view(torch.int8),
        "scales": scales,
    } | rest
    if bits == 4 and scales.dim() < 2:  # one scale for the tensor
        parts["scales"] = scales.reshape(-1, 1).expand(n, 1) if scales.numel() in (1, n) else scales
    if "weight_zero_point" in entries:
        stored = entries.take("weight_zero_point", torch.int32, torch.int8)
        if stored.dtype == torch.int8:
            zeros = stored.int() + (1 << bits - 1)
        elif stored.shape == (*stack, count_blocks(n * bits, 32), *scales.shape[-1:]):
            zeros = (_nibbles(stored.mT, n) if bits == 4 else _bytes(stored.mT)[..., :n]).mT
        else:
            raise entries.fault("weight_zero_point does not fit weight_scale")
        parts["zeros"] = zeros.to(torch.uint8)
    if "weight_g_idx" in entries:
        g_idx = entries.take("weight_g_idx", torch.int32, torch.int64, shape=(*stack, k))
        if (g_idx != -1).any():  # -1 throughout is a layer that was never reordered
            parts["g_idx"] = g_idx
    return _grouped(entries, f"int{bits}", parts, k)


def _compressed_tensors(entries: Entries) -> Layer:
    packed = "weight_packed" in entries or "weight" not in entries
    if packed:
        codes = entries.matrix("weight_packed", torch.int32, torch.uint8)
    else:
        codes = entries.matrix("weight", torch.int8, E4M3)
    scales = entries.scales(
        "weight_scale", *_SCALES, signed=codes.dtype in (torch.int32, torch.int8)
    )
    if codes.dtype == torch.int32:
        return _packed_integers(
            entries, codes, scales, entries.optional("input_scale", "input_scale")
        )
    if "weight_zero_point" in entries:
        zeros = entries.take("weight_zero_point", torch.int8, torch.uint8, E4M3)
        if zeros.view(torch.uint8).any():
            raise entries.fault("weight_zero_point is not zero, and this format is symmetric")
    if "weight_shape" in entries:
        shape = entries.take("weight_shape", torch.int64, torch.int32).flatten().tolist()
        if shape[-2:] != [codes.shape[-2], codes.shape[-1] * (1 + packed)]:
            raise entries.fault(f"weight_shape is {shape}, which the codes do not hold")
    if not packed:
        return _eight_bit(entries, codes, scales, entries.optional("input_scale", "input_scale"))
    if scales.dtype == E4M3 and "weight_global_scale" not in entries:
        raise entries.fault("the entry 'weight_global_scale' is missing")
    rest = entries.optional("weight_global_scale", "global_scale", divides=True)
    rest |= entries.optional("input_global_scale", "input_scale", divides=True)
    return _four_bit_floats(entries, codes, scales, rest)


def _modelopt(entries: Entries) -> Layer:
    codes = entries.matrix("weight", torch.uint8, torch.int8, E4M3)
    scales = entries.scales("weight_scale", *_SCALES, signed=codes.dtype != E4M3)
    rest = entries.optional("input_scale", "input_scale")
    if codes.dtype != torch.uint8:
        return _eight_bit(entries, codes, scales, rest)
    if scales.dtype in FLOATS:  # signed INT4, with two rows in each byte
        rows = numbers.unpack_nibbles(codes.mT, 2 * codes.shape[-2]).mT ^ 8
        parts = {"codes": numbers.pack_nibbles(rows), "scales": scales} | rest
        return _grouped(entries, "int4", parts, codes.shape[-1])
    if scales.dtype == E4M3 and "weight_scale_2" not in entries:
        raise entries.fault("the entry 'weight_scale_2' is missing")
    rest |= entries.optional("weight_scale_2", "global_scale", zero=True)
    return _four_bit_floats(entries, codes, scales, rest)


def _fp8(entries: Entries) -> Layer:
    codes = entries.matrix("weight", E4M3, torch.uint8).view(E4M3)
    name = next((n for n in ("weight_scale_inv", "scale") if n in entries), "weight_scale")
    scales = entries.scales(name, *FLOATS, E8M0, torch.uint8)
    inputs = "activation_scale" if "activation_scale" in entries else "input_scale"
    return _eight_bit(entries, codes, scales, entries.optional(inputs, "input_scale"))


def _mxfp4(entries: Entries) -> Layer:
    blocks = entries.take("blocks", torch.uint8)
    if blocks.dim() not in (3, 4) or blocks.shape[-1] != 16:
        raise entries.fault(f"blocks has shape {list(blocks.shape)}, not [..., N, K/32, 16]")
    scales = entries.scales("scales", torch.uint8, E8M0)
    if scales.shape != blocks.shape[:-1]:
        raise entries.fault(f"scales has shape {list(scales.shape)}, not {list(blocks.shape[:-1])}")
    return entries.build("mxfp4", {"codes": blocks.flatten(-2), "scales": scales})


SCHEMES: dict[str, Callable[[Entries], Layer]] = {
    "gptq": lambda entries: _gptq(entries, stored_short_by=1),
    "gptq_v2": lambda entries: _gptq(entries, stored_short_by=0),
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": bitsandbytes.read,
}


def read(tensors: Mapping[str, torch.Tensor], scheme: str, group_size: int | None) -> Layer:
    """One layer, in the plain layout."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise InvalidRequest(f"unknown scheme {scheme!r}; known: {', '.join(SCHEMES)}")
    if not isinstance(tensors, Mapping):
        raise InvalidRequest(
            f"tensors must map entries' names to tensors, got {type(tensors).__name__}"
        )
    if group_size is not None and not (
        type(group_size) is int and (group_size > 0 or group_size == -1)
    ):
        raise InvalidRequest(f"group_size={group_size!r} is not a positive integer or -1")
    entries = Entries(tensors, scheme, group_size)
    layer = SCHEMES[scheme](entries)
    entries.finish()
    return layer
