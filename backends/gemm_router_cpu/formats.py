"""The formats that the kernels read. The types' names are those of csrc/common/types.h."""

from typing import NamedTuple

import torch

from gemm_router import kit

PANEL = 16  # output columns that lie side by side once packed
# The formats of csrc/blockwise, and the values of K in a record of each, or 0 for one group.
BLOCKWISE = {"q4_k": 256, "q5_k": 256, "q6_k": 256, "q5_0": 64, "q5_1": 64, "nf4": 0, "fp4": 0}
QUANTIZED = ("int4", "int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", *BLOCKWISE)
ACT_QUANTS = ("int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
_DENSE = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# An absent operand is never read, so any type will do for it.
FLOATS: dict[torch.dtype | None, str] = {None: "f32"} | _DENSE


class Format(NamedTuple):
    """`scale` is None where the scales are floats. `storage` is the dtype of the plain values."""

    code: str
    bits: int
    scale: str | None
    storage: torch.dtype


def _quantized(name: str) -> Format:
    codes, scale = kit.FORMATS[name].codes, kit.FORMATS[name].scales.type
    if name in BLOCKWISE:  # whose name tells the kernels what its scales are
        return Format("blockwise", codes.bits, "f32", codes.dtypes[0])
    return Format(codes.type, codes.bits, None if scale == "float" else scale, codes.dtypes[0])


FORMATS = {name: Format(name, 8 * dtype.itemsize, None, dtype) for dtype, name in _DENSE.items()}
FORMATS |= {name: _quantized(name) for name in QUANTIZED}
