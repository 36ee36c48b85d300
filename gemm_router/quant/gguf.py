"""Reads the blocks of a GGUF tensor into the format that holds their values exactly."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.parts import describe_parts
from gemm_router.spec.formats import Operand, Parts
from gemm_router.spec.formats.ggml import split_codes

_CHUNK_VALUES = 1 << 18  # rearranged at a time, which bounds the temporaries
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(packed: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Small numbers in ggml's order: the lowest field of `run` bytes, then their next field."""
    runs, mask = packed.unflatten(1, (-1, run)), (1 << bits) - 1
    return torch.stack([runs >> shift & mask for shift in range(0, 8, bits)], 2).flatten(1)


def _half(two_bytes: torch.Tensor) -> torch.Tensor:
    return two_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16)


# Each of these takes the fields of many blocks, as uint8 `[blocks, bytes]`.


def _q4_0(d: torch.Tensor, low: torch.Tensor) -> Parts:
    return split_codes(_fields(low, 4, 16), 4) | {"scales": _half(d)}


def _q4_1(d: torch.Tensor, m: torch.Tensor, low: torch.Tensor) -> Parts:
    return split_codes(_fields(low, 4, 16), 5) | {"scales": _half(d), "mins": _half(m)}


def _q5_0(d: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> Parts:
    return split_codes(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, 5) | {"scales": _half(d)}


def _q5_1(d: torch.Tensor, m: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> Parts:
    return _q5_0(d, high, low) | {"mins": _half(m)}


def _q8_0(d: torch.Tensor, codes: torch.Tensor) -> Parts:
    return {"codes": codes.view(torch.int8), "scales": _half(d)}


def _super_blocks(d: torch.Tensor, dmin: torch.Tensor) -> Parts:
    """ggml subtracts the minimum, and our formats add it."""
    return {"super_scales": _half(d), "super_mins": -_half(dmin)}


def _q2_k(scales: torch.Tensor, codes: torch.Tensor, d: torch.Tensor, dmin: torch.Tensor) -> Parts:
    inner = {"scales": scales & 15, "mins": scales >> 4}
    return split_codes(_fields(codes, 2, 32), 4) | inner | _super_blocks(d, dmin)


def _q3_k(high: torch.Tensor, low: torch.Tensor, scales: torch.Tensor, d: torch.Tensor) -> Parts:
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    signed = (_fields(scales[:, :8], 4, 8) | _fields(scales[:, 8:], 2, 4) << 4) - 32
    # The middle code, which stands for zero, moves from 4 to 32.
    return split_codes(codes + 28, 6) | {"scales": signed, "super_scales": _half(d)}


def _six_bit_scales(packed: torch.Tensor) -> Parts:
    """The first four of each fill a byte's low bits, and lend the top two to the last four."""
    scales, mins, rest = packed.split(4, 1)
    return {
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        "mins": torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], 1),
    }


def _q4_k(d: torch.Tensor, dmin: torch.Tensor, scales: torch.Tensor, low: torch.Tensor) -> Parts:
    return split_codes(_fields(low, 4, 32), 4) | _six_bit_scales(scales) | _super_blocks(d, dmin)


def _q5_k(
    d: torch.Tensor, dmin: torch.Tensor, scales: torch.Tensor, high: torch.Tensor, low: torch.Tensor
) -> Parts:
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return split_codes(codes, 5) | _six_bit_scales(scales) | _super_blocks(d, dmin)


def _q6_k(low: torch.Tensor, high: torch.Tensor, scales: torch.Tensor, d: torch.Tensor) -> Parts:
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return split_codes(codes, 6) | {"scales": scales, "super_scales": _half(d)}


def _iq4_nl(d: torch.Tensor, codes: torch.Tensor) -> Parts:
    index, table = _fields(codes, 4, 16), codes.new_tensor(_IQ4_VALUES, dtype=torch.int8)
    values = table.index_select(0, index.flatten().int()).view(index.shape)
    return {"codes": values, "scales": _half(d)}


def _iq4_xs(d: torch.Tensor, high: torch.Tensor, low: torch.Tensor, codes: torch.Tensor) -> Parts:
    inner = (_fields(low, 4, 1) | _fields(high, 2, 1) << 4).float() - 32
    return _iq4_nl(d, codes) | {"scales": inner * _half(d)}


def _mxfp4(exponent: torch.Tensor, codes: torch.Tensor) -> Parts:
    return split_codes(_fields(codes, 4, 16), 4) | {"scales": exponent}


class _Type(NamedTuple):
    format: str
    group: int  # values under one of that format's scales
    values: int  # in one of ggml's blocks
    fields: tuple[int, ...]  # the bytes of each argument of `read`
    read: Callable[..., Parts]


_TYPES = {
    "Q4_0": _Type("int4", 32, 32, (2, 16), _q4_0),
    "Q4_1": _Type("q5_1", 32, 32, (2, 2, 16), _q4_1),
    "Q5_0": _Type("q5_0", 32, 32, (2, 4, 16), _q5_0),
    "Q5_1": _Type("q5_1", 32, 32, (2, 2, 4, 16), _q5_1),
    "Q8_0": _Type("int8", 32, 32, (2, 32), _q8_0),
    "Q2_K": _Type("q4_k", 16, 256, (16, 64, 2, 2), _q2_k),
    "Q3_K": _Type("q6_k", 16, 256, (32, 64, 12, 2), _q3_k),
    "Q4_K": _Type("q4_k", 32, 256, (2, 2, 12, 128), _q4_k),
    "Q5_K": _Type("q5_k", 32, 256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": _Type("q6_k", 16, 256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": _Type("int8", 32, 32, (2, 16), _iq4_nl),
    "IQ4_XS": _Type("int8", 32, 256, (2, 2, 4, 128), _iq4_xs),
    "MXFP4": _Type("mxfp4", 32, 32, (1, 16), _mxfp4),
}


def _first_not_finite(kind: _Type, parts: Parts) -> int | None:
    """The first block with a scale or a minimum that is infinite or NaN."""
    flags = [~part.isfinite() for part in parts.values() if part.is_floating_point()]
    bad = parts["scales"] == 255 if kind.format == "mxfp4" else torch.cat(flags, 1)
    return int(bad.nonzero()[0, 0]) if not bad.is_meta and bad.any() else None


def read(data: torch.Tensor, name: str) -> tuple[Operand, Parts]:
    """See `QTensor.from_gguf`."""
    if not isinstance(name, str) or name not in _TYPES:
        raise InvalidRequest(f"cannot read the GGUF type {name!r}; known: {', '.join(_TYPES)}")
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
        got = data.dtype if isinstance(data, torch.Tensor) else type(data).__name__
        raise InvalidRequest(f"from_gguf takes a uint8 tensor, got {got}")
    kind, size = _TYPES[name], sum(_TYPES[name].fields)
    if data.dim() < 2 or not data.numel() or data.shape[-1] % size:
        raise InvalidRequest(
            f"{name} takes [..., N, bytes], with one or more blocks of {size} bytes in each row, "
            f"and got shape {list(data.shape)}"
        )
    blocks, parts = data.reshape(-1, size), {}
    step = len(blocks) if data.is_meta else _CHUNK_VALUES // kind.values
    for start in range(0, len(blocks), step):
        piece = kind.read(*blocks[start : start + step].split(list(kind.fields), 1))
        if (bad := _first_not_finite(kind, piece)) is not None:
            raise InvalidRequest(f"block {start + bad} of the {name} data has no finite scale")
        for key, part in piece.items():
            if not start:
                parts[key] = part.new_empty(len(blocks), part.shape[1])
            parts[key][start : start + step] = part
    shaped = {key: part.view(*data.shape[:-1], -1) for key, part in parts.items()}
    return describe_parts(kind.format, shaped, block=(1, kind.group))
