# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Decodes the formats that hold ggml's types. gemm_router/spec/formats/ggml.py explains them."""

import triton
import triton.language as tl

from gemm_router_triton.kernels import numbers

SUPER_BLOCK = tl.constexpr(256)


@triton.jit
def _per_block(inner, outer, rows, blocks, step, T: tl.constexpr):
    """The scales or the minimums under a tile, as float32. A step lies in one super-block."""
    offsets, mask = blocks
    values = tl.load(inner + offsets, mask, 0)
    if outer is not None:
        factor = tl.load(outer + rows.super_scales + step // (SUPER_BLOCK // T.k), rows.live, 0)
        values = numbers.from_int8(values, 0, tl.float32, False) * factor.to(tl.float32)[:, None]
    return values.to(tl.float32)


@triton.jit
def planes(operand, words, blocks, step, C: tl.constexpr, T: tl.constexpr):
    """As `decode.planes`. Each value is exact in float32, and is then rounded once."""
    at, _, rows = operand
    width: tl.constexpr = T.k // C.planes
    extra: tl.constexpr = 0 if at.high is None else 32 // C.group  # bits of each code in `high`
    middle: tl.constexpr = 8 << extra if at.mins is None else 0
    scales = numbers.spread(_per_block(at.scales, at.super_scales, rows, blocks, step, T), width)
    if at.mins is not None:
        mins = numbers.spread(_per_block(at.mins, at.super_mins, rows, blocks, step, T), width)
    if at.high is not None:
        high = numbers.spread(tl.load(at.high + blocks[0], blocks[1], 0), width)

    tiles = ()
    for plane in tl.static_range(C.planes):
        codes = words.to(tl.int32) >> 4 * plane & 15
        if C.packed > C.planes:
            codes = tl.interleave(codes, words.to(tl.int32) >> 4)
        if at.high is not None:
            place = (step * T.k + tl.arange(0, width) * C.planes + plane) % C.group
            shift = place % 8 // 2 * 8 + (place // 8 * 2 + place % 2) * extra
            codes |= (high >> shift[None, :] & (1 << extra) - 1) << 4
        lifted = numbers.lifted(codes, 0, 63, tl.float32, False)
        values = (lifted - (numbers.lift(tl.float32) + middle)) * scales
        if at.mins is not None:
            values += mins
        tiles = tiles + (values.to(T.dot),)  # noqa: RUF005
    return tiles
