# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Reads a tile of `x` or of the weight, in any format, as the type that the dot takes.

An operand is its `Addresses`, its `Strides`, and the `Origins` of the tile's rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gemm_router_triton.kernels import ggml, numbers


class Origins(NamedTuple):
    """For each row of a tile: whether it exists, and 64-bit offsets to the start of its parts."""

    live: Any
    codes: Any
    scales: Any
    global_scale: Any
    g_idx: Any
    super_scales: Any


@triton.jit
def origins(at, strides, matrix, row, live, k, C: tl.constexpr, T: tl.constexpr):
    """`matrix` and `row` are 64-bit. `codes` comes as pointers to the first step's words."""
    along = tl.arange(0, T.k // C.packed).to(tl.int64) * strides.column
    codes = at.codes + (matrix * strides.matrix + row * strides.row)[:, None] + along[None, :]
    scales, global_scale, g_idx, super_scales = 0, 0, 0, 0
    if C.swizzled:
        scales = row // 128 * strides.scale_row + row % 32 * 16 + row % 128 // 32 * 4
    elif at.scales is not None:
        scales = row // C.rows * strides.scale_row
    if at.scales is not None:
        scales += matrix * strides.scale_matrix
    if at.global_scale is not None:
        global_scale = matrix * strides.global_matrix + row * strides.global_row
    if at.rows_per_g_idx is not None:
        flat = row if strides.height is None else matrix * strides.height + row
        g_idx = flat // at.rows_per_g_idx * k
    if at.super_scales is not None:
        super_scales = (matrix * strides.height + row) * tl.cdiv(k, ggml.SUPER_BLOCK)
    return Origins(live, codes, scales, global_scale, g_idx, super_scales)


@triton.jit
def _inside(live, step, width: tl.constexpr, limit, T: tl.constexpr):
    """Which of a step's `width` columns exist, of the `limit` in a row."""
    mask = live[:, None]
    if T.ragged:
        mask = mask & (step * width + tl.arange(0, width) < limit)[None, :]
    return mask


@triton.jit
def _along(blocks, C: tl.constexpr):
    """How far past a row's first scale others are."""
    return blocks // 4 * 512 + blocks % 4 if C.swizzled else blocks


@triton.jit
def _scales(at, offsets, mask, dtype: tl.constexpr, C: tl.constexpr, T: tl.constexpr):
    scales = tl.load(at.scales + offsets, mask, 0)
    if C.scale == "e8m0":
        scales = numbers.from_e8m0(scales)
    elif C.scale == "e4m3":
        scales = numbers.from_e4m3(scales, 0, dtype, False, T.converts_e4m3)
    return scales.to(dtype)


@triton.jit
def row_scales(operand, step, C: tl.constexpr, T: tl.constexpr):
    """Each row's one scale in a step, as float32."""
    at, _, rows = operand
    offsets = rows.scales + _along(step // (C.group // T.k) if C.group else 0, C)
    return _scales(at, offsets, rows.live, tl.float32, C, T)


@triton.jit
def outer_scales(operand, C: tl.constexpr, T: tl.constexpr):
    """All that multiplies a whole row, as float32."""
    at, _, rows = operand
    scales = tl.full(rows.live.shape, 2.0 if T.dot == tl.float8e4b8 else 1.0, tl.float32)
    if C.scaled == "end":
        scales *= row_scales(operand, 0, C, T)
    if at.global_scale is not None:
        scales *= tl.load(at.global_scale + rows.global_scale, rows.live, 0)
    return scales


@triton.jit
def _blocks(operand, step, k, C: tl.constexpr, T: tl.constexpr):
    """The offsets of the scales and zero points under a tile, and which of them exist."""
    at, strides, rows = operand
    if at.g_idx is not None:
        columns = (step * T.k + tl.arange(0, T.k))[None, :]
        if at.rows_per_g_idx is None:
            blocks = tl.load(at.g_idx + columns, columns < k, 0)
        else:
            inside = _inside(rows.live, step, T.k, k, T)
            blocks = tl.load(at.g_idx + rows.g_idx[:, None] + columns, inside, 0)
        mask = rows.live[:, None] & (blocks >= 0) & (blocks < strides.scale_row)
    elif C.group == 0:
        blocks, mask = 0, rows.live[:, None]
    elif C.group >= T.k:
        blocks, mask = step // (C.group // T.k), rows.live[:, None]
    else:
        count: tl.constexpr = T.k // C.group
        blocks = (step * count + tl.arange(0, count))[None, :]
        mask = _inside(rows.live, step, count, tl.cdiv(k, C.group), T)
    return rows.scales[:, None] + _along(blocks, C), mask


@triton.jit
def _code(words, index: tl.constexpr, C: tl.constexpr, T: tl.constexpr):
    """One code of each word. INT4's come lifted, as their zero points do."""
    if C.code == "int4":
        tile = numbers.lifted(words, 4 * index, 15, T.dot, T.ptx)
    elif C.code == "e2m1":
        tile = numbers.from_e2m1(words, 4 * index, T.dot, T.ptx)
    elif C.code == "nf4" or C.code == "fp4":
        tile = numbers.from_table(words, 4 * index, C.code)
    elif words.dtype == T.dot:
        tile = words
    elif C.code == "int8":
        tile = numbers.from_int8(words, 8 * index, T.dot, T.ptx)
    elif C.code == "e4m3":
        tile = numbers.from_e4m3(words, 8 * index, T.dot, T.ptx, T.converts_e4m3)
    else:
        tile = words.to(T.dot)
    return tile


@triton.jit
def _values(words, plane: tl.constexpr, zeros, scales, C: tl.constexpr, T: tl.constexpr):
    tile = _code(words, plane, C, T)
    if C.packed > C.planes:
        tile = tl.interleave(tile, _code(words, 1, C, T))
    if C.code == "int4":
        tile -= (numbers.lift(T.dot) + 8) if zeros is None else zeros
    if scales is not None:
        tile = tile.to(scales.dtype) * scales
    return tile.to(T.dot)


@triton.jit
def planes(operand, step, k, C: tl.constexpr, T: tl.constexpr):
    """A step's `T.k` columns, as if dealt in turn to `C.planes` tiles.

    With several, each is one code of every word, so no value moves between lanes: it is cheaper to
    deal a thin `x` to match than to put a weight in order. Past K the values are zero, or in a
    format that `x` never has, finite.
    """
    at, strides, rows = operand
    length: tl.constexpr = T.k // C.packed
    inside = _inside(rows.live, step, length, k if C.packed == 1 else strides.row, T)
    words = tl.load(rows.codes + step * length * strides.column, inside, 0.0)

    if at.mins is not None or at.high is not None:
        tiles = ggml.planes(operand, words, _blocks(operand, step, k, C, T), step, C, T)
    else:
        tiles = _scaled_planes(operand, words, step, k, C, T)
    return tiles


@triton.jit
def _scaled_planes(operand, words, step, k, C: tl.constexpr, T: tl.constexpr):
    at = operand[0]
    width: tl.constexpr = T.k // C.planes
    zeros, scales = None, None
    if C.scaled == "value" or at.zeros is not None:
        offsets, mask = _blocks(operand, step, k, C, T)
    if at.zeros is not None:
        zeros = numbers.lifted(tl.load(at.zeros + offsets, mask, 0), 0, 0x7F, T.dot, False)
        zeros = numbers.spread(zeros, width)
    if C.scaled == "value":
        # A scale that the dot's type cannot hold multiplies in float32, so as to round only once.
        fits: tl.constexpr = C.scale != "float" or at.scales.dtype.element_ty == T.dot
        scales = numbers.spread(
            _scales(at, offsets, mask, T.dot if fits else tl.float32, C, T), width
        )
    tiles = ()
    for plane in tl.static_range(C.planes):
        tiles = tiles + (_values(words, plane, zeros, scales, C, T),)  # noqa: RUF005
    return tiles


@triton.jit
def _halves(tile):
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def deal(tile, hands: tl.constexpr):
    """Deals a tile's columns in turn to 1, 2 or 4 tiles."""
    if hands == 1:
        tiles = (tile,)
    elif hands == 2:
        tiles = _halves(tile)
    else:
        even, odd = _halves(tile)
        even, odd = _halves(even), _halves(odd)
        tiles = even[0], odd[0], even[1], odd[1]
    return tiles
