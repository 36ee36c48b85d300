"""The quantized formats. To add one, add its record here."""

from functools import partial
from typing import Any

import torch

from gemm_router.spec.formats import codecs, ggml, tables
from gemm_router.spec.formats.record import WHOLE, Block, Format, Option, Part

_INT4 = Part("int4", span=1, bits=4)
_INT8 = Part("int8", (torch.int8,), span=1)
_E4M3 = Part("e4m3", span=1, alias=torch.float8_e4m3fn)
_E2M1 = Part("e2m1", span=1, bits=4, alias=torch.float4_e2m1fn_x2)
_FLOAT = Part("float", (torch.float32, torch.float16, torch.bfloat16))
_E8M0 = Part("e8m0", alias=torch.float8_e8m0fnu)
_ROW, _TENSOR = (1, WHOLE), (WHOLE, WHOLE)
_GROUP_SIZE = Option({size: (1, size) for size in (32, 64, 128, WHOLE)}, " for a whole row")


def _scaled(
    codes: Part, largest: int, scales: Part, *blocks: Block, zeros: bool = False, **rest: Any
) -> Format:
    """A format whose value is its code, less any zero point, times its block's scale."""
    optional = {"zeros": Part("int4", default=8, limit=16)} if zeros else {}
    return Format(
        parts={"codes": codes, "scales": scales, **optional},
        blocks=blocks,
        largest=largest,
        encode=partial(codecs.encode, codes, largest, scales),
        decode=partial(codecs.decode, codes, scales),
        step=partial(codecs.steps, scales) if zeros else None,
        swizzles=scales != _FLOAT,
        **rest,
    )


def _looked_up(name: str, table: tables.Table) -> Format:
    """A format whose value is its code's entry in a table, times its block's scale."""
    sizes: dict[object, Block] = {size: (1, size) for size in (64, 128, 32)}
    return Format(
        parts={"codes": Part(name, span=1, bits=4), "scales": Part("float", (torch.float32,))},
        blocks=tuple(sizes.values()),
        options={"group_size": Option(sizes)},
        largest=1,
        encode=partial(tables.encode, table),
        decode=partial(tables.decode, table),
        table=table,
    )


def _ggml(bits: int, *sizes: int, mins: bool, super_blocks: bool) -> Format:
    """A format that holds some of ggml's types. `ggml.py` explains the parts."""
    half = Part("float", (torch.float16,))
    inner = Part("int8", alias=torch.int8) if super_blocks else half
    scaling = dict.fromkeys(("scales", "mins") if mins else ("scales",), inner)
    parts = {"codes": Part(f"uint{bits}", span=1, bits=4), **scaling}
    if super_blocks:
        parts |= {f"super_{name}": half._replace(span=ggml.SUPER_BLOCK) for name in scaling}
    if bits > 4:
        parts["high"] = Part("bits", (torch.int32,))
    blocks: dict[object, Block] = {size: (1, size) for size in sizes}
    return Format(
        parts=parts,
        blocks=tuple(blocks.values()),
        options={"group_size": Option(blocks)} if len(sizes) > 1 else {},
        largest=2**bits - 1 if mins else 2 ** (bits - 1),
        encode=partial(ggml.encode, bits, tuple(parts)),
        decode=partial(ggml.decode, bits),
        step=ggml.steps,
        shares_groups=("int8",),
        x_group=128,
    )


FORMATS = {
    "int4": _scaled(
        _INT4, 7, _FLOAT, (1, 128), _ROW, (1, 64), (1, 32),
        zeros=True, act_order=True, narrow_scales=True, shares_groups=("int8",),
        options={"group_size": _GROUP_SIZE, "symmetric": Option({True: None, False: "zeros"})},
    ),
    "int8": _scaled(
        _INT8, 127, _FLOAT, _ROW, (1, 128), (1, 64), (1, 32), _TENSOR,
        act_order=True, act_quant=True, options={"group_size": _GROUP_SIZE},
    ),
    "fp8": _scaled(
        _E4M3, 448, _FLOAT, _ROW, _TENSOR,
        act_quant=True, static_scale=True,
        options={"per": Option({"row": _ROW, "tensor": _TENSOR})},
    ),
    "fp8_block": _scaled(
        _E4M3, 448, _FLOAT, (128, 128), (1, 128),
        act_quant=True, options={"per": Option({"block": (128, 128), "row": (1, 128)})},
    ),
    "mxfp8": _scaled(_E4M3, 448, _E8M0, (1, 32), act_quant=True),
    "mxfp4": _scaled(_E2M1, 6, _E8M0, (1, 32), act_quant=True),
    "nvfp4": _scaled(
        _E2M1, 6, _E4M3._replace(span=None), (1, 16),
        global_range=6 * 448, act_quant=True, static_scale=True,
    ),
    "nf4": _looked_up("nf4", tables.NF4),
    "fp4": _looked_up("fp4", tables.FP4),
    "q4_k": _ggml(4, 32, 16, mins=True, super_blocks=True),
    "q5_k": _ggml(5, 32, mins=True, super_blocks=True),
    "q6_k": _ggml(6, 16, mins=False, super_blocks=True),
    "q5_0": _ggml(5, 32, mins=False, super_blocks=False),
    "q5_1": _ggml(5, 32, mins=True, super_blocks=False),
}  # fmt: skip
