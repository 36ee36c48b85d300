"""Turns a problem into kernels' arguments: types to compile for, and values to launch with."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gemm_router as gr
from gemm_router.kit import FORMATS
from gemm_router_common.names import DENSE
from gemm_router_triton.alignment import VECTOR
from gemm_router_triton.arithmetic import FLOATS, row_length
from gemm_router_triton.specs import Addresses, Coding, Finish, Outputs, Parameters, Strides
from gemm_router_triton.tactics import ceil_div

_TYPES = {
    **FLOATS,
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_GGML_PARTS = ("mins", "high", "super_scales", "super_mins")  # the last of `Addresses`
_NO_PARTS = (None,) * (len(Addresses._fields) - 1)
_BUFFER_BYTES = 2**31 - 2  # past this offset, AMD's buffer loads give zeros
_RUNS = {"halves": 0, "interleaved": 1, "blocks32": 32}
_FUNCTIONS = {"swiglu": "silu", "geglu": "gelu", "clamped_swiglu": "clamped", "situglu": "situ"}


class Arg(NamedTuple):
    """One argument. `kind` is a type, with what divides it after a colon, or else a constant."""

    kind: str | int
    value: int | float | None = None


def _each(tree: Any, field: int) -> Any:
    if tree is None or isinstance(tree, Arg):
        return tree and tree[field]
    items = [_each(item, field) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def kinds(tree: Any) -> Any:
    """Nested `Arg`s and Nones, as the compiler is told of them."""
    return _each(tree, 0)


def values(tree: Any) -> Any:
    """The same, as a launch passes them."""
    return _each(tree, 1)


def pointer(dtype: torch.dtype | None, alignment: int = 1) -> Arg | None:
    """An address that each call supplies, or None if there is no such operand."""
    if dtype is None:
        return None
    return Arg(f"*{_TYPES[dtype]}:{max(min(alignment, VECTOR), dtype.itemsize)}")


def count(value: int) -> Arg:
    """A number of which the compiler knows nothing, so that another compiles nothing."""
    return Arg("i32", value)


def size(value: int, kind: str = "i32", most: int = VECTOR) -> Arg:
    """A length or a stride. Loads can be wide only if the compiler knows what divides it."""
    divisor = math.gcd(value, max(most, 1))
    return Arg(f"{kind}:{divisor if divisor >= 4 else 1}", value)


def dense_strides(of: gr.Operand, alignment: int) -> Strides:
    """A stride of 1 is a constant, which tells the compiler which way to load."""
    *matrix, row, column = of.strides
    most = min(alignment, VECTOR) // DENSE[of.format].itemsize
    return Strides(
        size(matrix[0], "i64", most) if matrix else Arg(0),
        Arg(1) if row == 1 else size(row, "i64", most),
        Arg(1) if column == 1 else size(column, "i64", most),
    )


def _part_strides(part: tuple[int, ...], most: int = 1) -> tuple[Arg, Arg]:
    """From matrix to matrix and from row to row, of a part that may be shared along either."""
    *stack, rows, columns = (1, *part)
    by_matrix, most = rows * columns if math.prod(stack) > 1 else 0, math.gcd(columns, most)
    return size(by_matrix, "i64", most), size(columns if rows > 1 else 0, most=most)


def _word(coding: Coding) -> torch.dtype:
    if coding.native:
        return torch.float8_e4m3fn
    if coding.planes > 1:
        return torch.uint16
    return torch.int8 if coding.code == "int8" else torch.uint8


def _as_one_matrix(of: gr.Operand) -> gr.Operand | None:
    """A quantized `x` with its rows flattened, unless some of its scales go by matrix."""
    assert of.block is not None
    shapes = (of.shape, of.scale_shape, of.global_shape)
    shape, scales, outer = (s and (math.prod(s[:-1]), s[-1]) for s in shapes)
    by_row = of.layout == "plain" and of.block[0] <= 1
    by_row &= all(part[0] in (1, shape[0]) for part in (scales, outer) if part)
    flat = of._replace(shape=shape, scale_shape=scales, global_shape=outer)
    return flat if by_row or len(of.shape) <= 2 else None


def strides(of: gr.Operand, coding: Coding, alignment: int, is_x: bool) -> Strides:
    """Where an operand's values, scales and global scales are."""
    if not of.quantized:
        return dense_strides(of, alignment)
    flat = _as_one_matrix(of) if is_x else None
    of = flat or of
    height, length = (1, *of.shape)[-2], row_length(of) // _word(coding).itemsize
    scale_matrix, scale_row = _part_strides(of.scale_shape, 4)
    if of.layout == "swizzled":
        band = ceil_div(of.scale_shape[-1], 4) * 512
        scale_matrix, scale_row = size(ceil_div(height, 128) * band, "i64"), size(band)
    elif "g_idx" in of.parts:  # it is also the bound on the indices
        scale_row = count(of.scale_shape[-1])
    return Strides(
        size(height * length, "i64", math.gcd(length, VECTOR)),
        size(length),
        Arg(1),
        None if flat else count(height),
        scale_matrix,
        scale_row,
        *(_part_strides(of.global_shape) if "global_scale" in of.parts else ()),
    )


def addresses(
    of: gr.Operand, coding: Coding, alignment: int, is_x: bool
) -> tuple[Addresses, Callable[[Any], Any]]:
    """An operand's tensors, and the function that finds them on each call."""
    if not of.quantized:
        dense = Addresses(pointer(DENSE[of.format], alignment))
        return dense, lambda t: (t.data_ptr(), *_NO_PARTS)
    zeros, indexed, scaled = (name in of.parts for name in ("zeros", "g_idx", "global_scale"))
    # The problem does not say whether the rows of `x` share their `g_idx`, so its size must.
    varies, total = indexed and (is_x or "g_idx" in of.per_matrix), math.prod(of.shape)

    def find(tensor: gr.QTensor) -> tuple[int | None, ...]:
        parts = tensor.parts
        return (
            parts["codes"].data_ptr(),
            parts["scales"].data_ptr(),
            parts["zeros"].data_ptr() if zeros else None,
            parts["g_idx"].data_ptr() if indexed else None,
            parts["global_scale"].data_ptr() if scaled else None,
            total // parts["g_idx"].numel() if varies else None,
            *[parts[name].data_ptr() if name in parts else None for name in _GGML_PARTS],
        )

    held = FORMATS[of.format].parts
    described = Addresses(
        pointer(_word(coding), alignment),
        pointer(of.scale_dtype, alignment),
        pointer(torch.uint8 if zeros else None, alignment),
        pointer(torch.int32 if indexed else None),
        pointer(torch.float32 if scaled else None),
        Arg("i32") if varies else None,
        *(pointer(held[n].dtypes[0] if n in held else None, alignment) for n in _GGML_PARTS),
    )
    return described, find


def is_small(of: gr.Operand, is_x: bool) -> bool:
    """Whether 32-bit offsets reach every byte of each of its tensors."""
    if not of.quantized:
        shape = of.shape if len(of.strides) == 3 else (math.prod(of.shape[:-1]), of.shape[-1])
        last = sum((length - 1) * step for length, step in zip(shape, of.strides, strict=True))
        return (last + 1) * DENSE[of.format].itemsize <= _BUFFER_BYTES
    # Upper bounds: scales as if they were float32, one for each row, and padded by swizzling.
    *stack, rows, k = (1, *of.shape)
    scales = 4 * ceil_div(rows, 128) * 128 * ceil_div(of.scale_shape[-1], 4) * 4
    indices = 4 * k * (rows if is_x else 1) * ("g_idx" in of.parts)
    return math.prod(stack) * max(rows * row_length(of), scales, indices) <= _BUFFER_BYTES


def outputs(problem: gr.Problem) -> Outputs:
    """The output and the extras."""
    alignment = problem.alignment
    return Outputs(
        pointer(problem.out_dtype, alignment),
        pointer(torch.int32 if problem.form == "grouped" else None),
        pointer(problem.bias_dtype),
        Arg("fp32") if problem.alpha == "float" else None,
        pointer(torch.float32 if problem.alpha in ("tensor", "per_group") else None),
        pointer(torch.float32 if problem.row_scale else None),
        pointer(problem.residual_dtype, alignment),
        pointer(problem.saved_dtype, alignment),
    )


def find_outputs(out: torch.Tensor, extras: gr.Extras) -> tuple[int | float | None, ...]:
    """One call's `Outputs`. A launch ignores those that were compiled as None."""
    bias, alpha, offsets, row_scale, residual, saved = extras
    return (
        out.data_ptr(),
        None if offsets is None else offsets.data_ptr(),
        None if bias is None else bias.data_ptr(),
        *((None, alpha.data_ptr()) if isinstance(alpha, torch.Tensor) else (alpha, None)),
        None if row_scale is None else row_scale.data_ptr(),
        None if residual is None else residual.data_ptr(),
        None if saved is None else saved.data_ptr(),
    )


def epilogue(problem: gr.Problem) -> tuple[Finish, Parameters]:
    """The activation's kind, which is compiled in, and its numbers, which are not."""
    activation, numbers = problem.activation, []
    if activation is None or isinstance(activation, str):
        finish = Finish(activation or "none")
    else:
        glu = activation.glu if isinstance(activation, gr.DGLU) else activation
        tanh = getattr(glu, "approximate", None) == "tanh"
        function = "gelu_tanh" if tanh else _FUNCTIONS[glu.name]
        finish = Finish(function, glu is activation, glu is not activation, _RUNS[glu.layout])
        numbers = [Arg("fp32", n) for n in dataclasses.astuple(glu) if isinstance(n, float)]
    return finish, Parameters(*numbers)._replace(
        bias_stride=count(problem.n) if problem.bias_per_group else Arg(0),
        alpha_stride=Arg(int(problem.alpha == "per_group")),
    )
