"""One product, described without its tensors."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import torch

from gemm_router.device import Device
from gemm_router.device.lazy import lazy
from gemm_router.spec.activations import Activation, output_columns
from gemm_router.spec.formats import (
    DENSE_NAMES,
    FORMATS,
    PLAIN,
    SWIZZLED,
    WHOLE,
    Operand,
    count_blocks,
)

MAX_ALIGNMENT = 64  # all that torch's CPU allocator promises


def bucket(m: int) -> int:
    """The top of `m`'s range: each M up to 8, then 12, 16, 24, 32, 48 and so on."""
    step = 1 << max(0, (m - 1).bit_length() - 2)
    return m if m <= 8 else -(-m // step) * step


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first of a tensor that is not empty to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def describe_sizes(form: str, groups: int, m: int, n: int, k: int) -> str:
    """A product's sizes, as messages give them."""
    stack = {"plain": "", "batched": f"B={groups} ", "grouped": f"E={groups} "}[form]
    return f"{stack}M={m} N={n} K={k}"


@dataclass(frozen=True)
class Problem:
    """All that a kernel may depend on. It is built from the memo key alone.

    `x` and `weight` say how those are stored, and `form`, `activation` and `act_quant` are as in
    `route`. `dtype` is that of `x`, or `out_dtype` where `x` is quantized. `alpha` is the factor's
    kind, and `row_scale` whether there is one. `bias_dtype`, `residual_dtype` and `saved_dtype` are
    None for no operand, and with `bias_per_group` the bias is `[groups, N]`. `alignment` is a power
    of two, up to 64, that divides every address and row pitch in bytes. `precision` is what torch's
    settings allow a float32 product on `device` to round its operands to.
    """

    x: Operand
    weight: Operand
    dtype: torch.dtype
    out_dtype: torch.dtype
    device: Device
    form: Literal["plain", "batched", "grouped"] = "plain"
    activation: Activation = None
    act_quant: str | None = None
    alpha: Literal["one", "float", "tensor", "per_group"] = "one"
    bias_dtype: torch.dtype | None = None
    bias_per_group: bool = False
    row_scale: bool = False
    residual_dtype: torch.dtype | None = None
    saved_dtype: torch.dtype | None = None
    alignment: int = MAX_ALIGNMENT
    precision: Literal["ieee", "tf32", "bf16"] = "ieee"

    @property
    def m(self) -> int:
        """The rows of one batch entry, or of all groups."""
        return self.x.shape[1] if self.form == "batched" else math.prod(self.x.shape[:-1])

    @property
    def n(self) -> int:
        """The weight's rows. A GLU's output has half as many columns."""
        return self.weight.shape[-2]

    @property
    def k(self) -> int:
        """The length of each sum."""
        return self.weight.shape[-1]

    @property
    def groups(self) -> int:
        """B or E, and 1 for a plain product."""
        return math.prod(self.weight.shape[:-2])

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The output's shape, with the leading dimensions of `x`."""
        return (*self.x.shape[:-1], output_columns(self.activation, self.n))

    @property
    def static_input_scale(self) -> bool:
        """Whether `act_quant` takes its scale from the weight's `input_scale`."""
        form = FORMATS.get(self.act_quant or "")
        return form is not None and form.static_scale and "input_scale" in self.weight.parts

    @lazy
    def features(self) -> frozenset[str]:
        """Everything here that changes the result, by name. A backend must declare them all."""
        x, weight, activation = self.x, self.weight, self.activation
        needed = {
            "bias": self.bias_dtype is not None,
            "bias:batched": self.bias_per_group and self.form == "batched",
            "alpha": self.alpha == "float",
            "alpha:tensor": self.alpha in ("tensor", "per_group"),
            "row_scale": self.row_scale,
            "residual": self.residual_dtype is not None,
            "offsets": self.form == "grouped",
            "batched": self.form == "batched",
            "out_dtype": self.out_dtype != self.dtype,
            f"act_quant:{self.act_quant}": self.act_quant is not None,
            f"format:{weight.format}": weight.quantized,
            f"layout:{weight.layout}": weight.layout != PLAIN,
            "part:g_idx": "g_idx" in weight.parts,
            "part:global_scale": math.prod(weight.global_shape[-2:]) > 1,
            "part:input_scale": self.static_input_scale,
            f"x_format:{x.format}": x.quantized,
            f"x_layout:{x.layout}": x.layout != PLAIN,
            "x_part:g_idx": "g_idx" in x.parts,
            "x_part:global_scale": math.prod(x.global_shape) > 1,
        }
        for name, part in FORMATS[weight.format].parts.items() if weight.quantized else ():
            needed[f"part:{name}"] = part.default is not None and name in weight.parts
        if isinstance(activation, str):
            needed[f"activation:{activation}"] = True
        elif activation is not None:
            needed[f"activation:{activation.name}"] = True
            needed[f"glu_layout:{activation.layout}"] = True
        return frozenset(name for name, used in needed.items() if used)

    @lazy
    def family(self) -> Hashable:
        """The problem with M bucketed and the device reduced to its model."""
        return bucket(self.m), tuple(size > 1 for size in self.x.shape[:-1]), self.family_at_any_m

    @lazy
    def family_at_any_m(self) -> Hashable:
        """What the family shares with those that differ from it only in M."""
        x = self.x
        order = tuple(s if s < 2 else 2 + (s != self.k) for s in x.strides[-2:])
        reduced = {
            "x": x._replace(shape=(), scale_shape=(), global_shape=(), strides=order),
            "device": self.device.model,
        }
        return self.features, *(reduced.get(f.name, getattr(self, f.name)) for f in fields(self))

    def _dense(self, operand: Operand, dimensions: int) -> Operand:
        if not operand.strides:
            return operand
        rows = operand.shape[-2] if dimensions == 3 else math.prod(operand.shape[:-1])
        return operand._replace(strides=dense_strides((self.groups, rows, self.k))[-dimensions:])

    def contiguous(self) -> Self:
        """The problem after `x` and the weight are copied into contiguous rows."""
        x = self._dense(self.x, 3 if self.form == "batched" else 2)
        weight = self._dense(self.weight, len(self.weight.shape))
        return self if (x, weight) == (self.x, self.weight) else replace(self, x=x, weight=weight)

    def with_rows(self, m: int) -> Self:
        """The same product of a contiguous `x` with `m` rows."""
        x, (*outer, _, k) = self.x, self.x.shape if len(self.x.shape) > 1 else (1, self.k)
        outer = outer if self.form == "batched" else [1] * len(outer)
        shape = (*outer, m, k)
        if x.block:
            per_row = m if math.prod(x.global_shape) > 1 else 1
            x = x._replace(
                scale_shape=(*outer, count_blocks(m, x.block[0]), x.scale_shape[-1]),
                global_shape=x.global_shape and (*[1] * len(outer), per_row, 1),
            )
        problem = replace(self, x=x._replace(shape=shape))
        return replace(problem, x=problem.contiguous().x)

    def bare(self, out_dtype: torch.dtype) -> Self:
        """The product alone, as a backend runs it before an epilogue pass."""
        pitch = self.n * out_dtype.itemsize | self.alignment
        product = (self.x, self.weight, self.dtype, out_dtype, self.device, self.form)
        return type(self)(
            *product, act_quant=self.act_quant, alignment=pitch & -pitch, precision=self.precision
        )

    def flattened(self) -> Self:
        """The problem with the leading dimensions of a plain product's `x` merged."""
        if self.form != "plain":
            return self
        x, rows = self.x, self.m if math.prod(self.x.global_shape) > 1 else 1
        merged = x._replace(
            shape=(self.m, self.k),
            scale_shape=x.scale_shape and (self.m, x.scale_shape[-1]),
            global_shape=x.global_shape and (rows, 1),
        )
        return replace(self, x=merged)

    def with_swizzled_x(self) -> Self | None:
        """The problem once `x` has swizzled scales, if its format has those and they are plain."""
        name = self.act_quant or self.x.format
        if name not in FORMATS or not FORMATS[name].swizzles or self.x.layout != PLAIN:
            return None
        flat = self.flattened()
        if self.act_quant:
            return flat.prequantized(swizzled=True)
        return replace(flat, x=flat.x._replace(layout=SWIZZLED))

    def prequantized(self, swizzled: bool = False) -> Self:
        """The problem as a backend sees it after a pass has applied `act_quant`."""
        assert self.act_quant is not None
        form, shape, weight = FORMATS[self.act_quant], self.x.shape, self.weight
        block, rows = (1, form.blocks[0][1]), (*shape[:-1], 1)
        parts = [name for name, part in form.parts.items() if part.default is None]
        columns = count_blocks(self.k, block[1])
        if weight.block and self.act_quant in FORMATS[weight.format].shares_groups:
            block, columns = weight.block, weight.scale_shape[-1]
            if size := FORMATS[weight.format].x_group:
                block, columns = (1, size), count_blocks(self.k, size)
            parts += ["g_idx"] * ("g_idx" in weight.parts)
        shared = self.static_input_scale and self.form == "plain"
        scale_shape, global_shape = (*shape[:-1], columns), rows[:0]
        if form.global_range:
            parts.append("global_scale")
            global_shape = (1,) * len(shape) if shared else rows
        elif shared:
            block, scale_shape = (WHOLE, WHOLE), (1,) * len(shape)
        x = Operand(
            self.act_quant,
            shape,
            SWIZZLED if swizzled else PLAIN,
            block,
            tuple(parts),
            form.scales.dtypes[0],
            scale_shape,
            global_shape,
        )
        pitch = form.codes.width(self.k) | self.alignment
        return replace(self, x=x, act_quant=None, dtype=self.out_dtype, alignment=pitch & -pitch)

    def __str__(self) -> str:
        types = f"{self.x.format} x {self.weight.format} -> {DENSE_NAMES[self.out_dtype]}"
        options = "".join(f", {name}" for name in sorted(self.features) if "format:" not in name)
        sizes = describe_sizes(self.form, self.groups, self.m, self.n, self.k)
        return f"{sizes}, {types}{options} on {self.device}"
