# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Small number types to and from floats, in bit operations that every architecture has.

A GPU converts integers to floats at an eighth of the rate at which it masks and adds, which would
make a 4-bit product wait for arithmetic and not for memory.
"""

import triton
import triton.language as tl

from gemm_router import kit


@triton.constexpr_function
def lift(dtype):
    """The power of two at which the last bit of `dtype` is worth 1."""
    return 2.0**dtype.fp_mantissa_width if dtype.is_floating() else 0


@triton.constexpr_function
def _lift_bits(dtype):
    return (dtype.exponent_bias + dtype.fp_mantissa_width) << dtype.fp_mantissa_width


@triton.constexpr_function
def _field_ptx(shift, mask):
    move = f"{'shl' if shift >= 0 else 'shr'}.b32 t, $1, {abs(shift)};"
    return f"{{ .reg .b32 t; {move} lop3.b32 $0, t, {mask * 0x10001}, $2, 0xEA; }}"


@triton.jit
def _field(words, shift: tl.constexpr, mask: tl.constexpr, rest, ptx: tl.constexpr):
    """`words << shift & mask | rest` in 16 bits, where a negative shift is to the right.

    In PTX it works on both halves of a register at once, which the compiler would take apart.
    """
    if ptx and words.dtype == tl.uint16:
        operands = words, rest
        bits = tl.inline_asm_elementwise(
            _field_ptx(shift, mask), "=r,r,r", operands, tl.uint16, is_pure=True, pack=2
        )
    elif shift >= 0:
        bits = words.to(tl.uint16) << shift & mask | rest
    else:
        bits = words.to(tl.uint16) >> -shift & mask | rest
    return bits


@triton.jit
def lifted(words, low: tl.constexpr, mask: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr):
    """`(words >> low & mask) + lift(dtype)`, for a field below that. Differences are exact."""
    if dtype == tl.int8:
        values = (words >> low & mask).to(dtype)
    elif dtype == tl.float32:
        values = (words.to(tl.uint32) >> low & mask | _lift_bits(dtype)).to(dtype, bitcast=True)
    else:
        rest = tl.full((), _lift_bits(dtype), tl.uint16)
        values = _field(words, -low, mask, rest, ptx).to(dtype, bitcast=True)
    return values


@triton.jit
def from_int8(words, low: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr):
    """The signed byte at bit `low`: its other bits less its sign bit, which is worth 128.

    That bit lands in bfloat16's exponent, where it doubles a lift of 128, and so still adds 128.
    """
    if words.dtype == tl.int8:
        words = words.to(tl.uint8, bitcast=True)
    return lifted(words, low, 0x7F, dtype, ptx) - lifted(words, low, 0x80, dtype, ptx)


@triton.jit
def _from_minifloat(
    words,
    low: tl.constexpr,
    width: tl.constexpr,
    mantissa: tl.constexpr,
    dtype: tl.constexpr,
    ptx: tl.constexpr,
):
    """Moves the fields into a 16-bit float, subnormals too, and corrects the exponent's bias.

    Only NVIDIA's GPUs are relied on to multiply bfloat16's subnormals.
    """
    half: tl.constexpr = dtype if ptx and dtype == tl.bfloat16 else tl.float16
    bias: tl.constexpr = (1 << (width - mantissa - 2)) - 1
    spare: tl.constexpr = half.fp_mantissa_width - mantissa
    sign = _field(words, 16 - width - low, 0x8000, tl.full((), 0, tl.uint16), ptx)
    bits = _field(words, spare - low, ((1 << (width - 1)) - 1) << spare, sign, ptx)
    return bits.to(half, bitcast=True) * 2.0 ** (half.exponent_bias - bias)


@triton.jit
def from_e2m1(words, low: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr):
    """The value of the nibble at bit `low`."""
    return _from_minifloat(words, low, 4, 1, dtype, ptx).to(dtype)


@triton.jit
def from_e4m3(words, low: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr, cvt: tl.constexpr):
    """The value of the byte at bit `low`, or half of it as AMD's older 8-bit float.

    `cvt` says that the hardware converts the type.
    """
    if dtype == tl.float8e4b8:  # its one NaN has the bits of E4M3's negative zero
        words = tl.where(words == 0x80, 0, words)
        values = tl.where(words & 0x7F == 0x7F, 0x80, words).to(dtype, bitcast=True)
    elif cvt and words.dtype == tl.uint8:
        values = words.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)
    else:
        values = _from_minifloat(words, low, 8, 3, dtype, ptx)
        # NaN's code reads as 480. Of all the codes only it overflows here, and 0 * inf is NaN.
        values += values * (7.3e35 if values.dtype == tl.bfloat16 else 140.0) * 0.0
    return values.to(dtype)


@triton.jit
def from_e8m0(codes):
    """`2 ** (code - 127)` as float32, and NaN for 255."""
    wide = codes.to(tl.int32)
    return ((wide << 23) | tl.where((wide == 0) | (wide == 255), 1 << 22, 0)).to(
        tl.float32, bitcast=True
    )


@triton.constexpr_function
def _entry(name, code):
    return kit.FORMATS[name].table[code]


@triton.jit
def from_table(words, low: tl.constexpr, name: tl.constexpr):
    """The entry that the nibble at bit `low` picks, as float32. Each bit halves the choices."""
    choices = ()
    for code in tl.static_range(16):
        choices = choices + (tl.full((), _entry(name, code), tl.float32),)  # noqa: RUF005
    for bit in tl.static_range(4):
        odd, halved = (words & (1 << (low + bit))) != 0, ()
        for pair in tl.static_range(8 >> bit):
            halved = halved + (tl.where(odd, choices[2 * pair + 1], choices[2 * pair]),)  # noqa: RUF005
        choices = halved
    return choices[0]  # type: ignore[misc]


@triton.jit
def spread(per_block, width: tl.constexpr):
    """Each block's value at each of its share of `width` columns.

    Left to broadcast from one column, it would be widened first and then moved between lanes.
    """
    rows: tl.constexpr = per_block.shape[0]
    blocks: tl.constexpr = per_block.shape[1]
    if blocks < width:
        repeated = tl.broadcast_to(per_block[:, :, None], (rows, blocks, width // blocks))
        per_block = tl.reshape(repeated, (rows, width))
    return per_block


@triton.jit
def _nearest(values):
    """Rounds floats below 2 ** 22 to integers, ties to even."""
    return (values + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def to_int8(values):
    """The nearest code from -127 to 127, and 0 for NaN."""
    clamped = tl.minimum(tl.maximum(values, -127.0), 127.0)
    return tl.where(values == values, _nearest(clamped), 0).to(tl.int8)


@triton.jit
def _to_minifloat(
    values, width: tl.constexpr, mantissa: tl.constexpr, largest: tl.constexpr, nan: tl.constexpr
):
    least: tl.constexpr = 2 - (1 << (width - mantissa - 2))
    size = tl.minimum(tl.abs(values), largest)
    exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, least)
    steps = _nearest(size * ((127 + mantissa - exponent) << 23).to(tl.float32, bitcast=True))
    sign = tl.where(values.to(tl.int32, bitcast=True) < 0, 1 << (width - 1), 0)
    codes = ((exponent - least) << mantissa) + steps + sign
    return tl.where(values == values, codes, nan).to(tl.uint8)


@triton.jit
def to_e4m3(values):
    """The nearest code, ties to even, saturating."""
    return _to_minifloat(values, 8, 3, 448.0, 0x7F)


@triton.jit
def to_e2m1(values):
    """The nearest code, ties to even, saturating, and 0 for NaN."""
    return _to_minifloat(values, 4, 1, 6.0, 0)


@triton.jit
def to_e8m0(values):
    """Rounds floats that are not negative up to a power of two."""
    bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    exponent = (tl.minimum(bits, 0x7F800000) + 0x7FFFFF) >> 23
    return tl.where(bits <= 1 << 22, 0, exponent).to(tl.uint8)
