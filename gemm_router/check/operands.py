"""Seeded operands for a problem. The user's random state is never touched."""

import math
import sys
from typing import NamedTuple

import torch

from gemm_router.quant.layouts import ROW_STEP, known_layouts
from gemm_router.quant.parts import plain_parts
from gemm_router.quant.qtensor import QTensor, decoded_rows, row_ranges
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, FORMATS, PLAIN, WHOLE, Operand, codecs, count_blocks
from gemm_router.spec.formats.record import Target
from gemm_router.spec.problem import MAX_ALIGNMENT, Problem, dense_strides, extent

SPREAD = 2.5  # of a sum, so that each activation is seen where it bends
_ROW_SIZES = (1.0, 4.0, 0.4)  # then where it saturates, and where it is nearly straight
MOST_GROUPS = 6  # that are compared with the reference
_WHOLE_VALUES = 1 << 21  # a weight with more is made of a sample's rows


class Segment(NamedTuple):
    """Rows that share a weight. The first `distinct` differ, and the rest repeat them."""

    group: int
    start: int
    stop: int
    distinct: int


class Operands(NamedTuple):
    """One call. Row `i` of every operand equals row `twin[i]`, and so must the output's."""

    x: torch.Tensor | QTensor
    weight: torch.Tensor | QTensor
    extras: Extras
    segments: list[Segment]
    twin: torch.Tensor

    def tensors(self) -> list[torch.Tensor]:
        """Every input, with a `QTensor` as its parts."""
        values = (self.x, self.weight, *self.extras)
        every = [t for v in values for t in (v.parts.values() if isinstance(v, QTensor) else [v])]
        return [t for t in every if isinstance(t, torch.Tensor)]


def with_fewer(weight: Operand, rows: int, matrices: int) -> Operand:
    """The same kind of weight in the plain layout, with at most so many rows and matrices."""

    def cut(shape: tuple[int, ...], most: int) -> tuple[int, ...]:
        return shape and (*(min(s, matrices) for s in shape[:-2]), min(shape[-2], most), shape[-1])

    shape, height = cut(weight.shape, rows), weight.block[0] if weight.block else 1
    return weight._replace(
        shape=shape,
        layout=PLAIN,
        scale_shape=cut(weight.scale_shape, count_blocks(rows, height)),
        global_shape=cut(weight.global_shape, rows),
        strides=weight.strides and dense_strides(shape),
    )


def _once(strides: tuple[int, ...]) -> tuple[slice, ...]:
    """What to write, since an expanded size has one value."""
    return tuple(slice(None if step else 1) for step in strides)


class Source:
    """Makes operands for one problem, with the strides and the alignment that it states."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _integers(self, high: int, count: int) -> torch.Tensor:
        return torch.randint(high, (count,), generator=self._generator, device="cpu")

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Flat memory that is aligned no better than the problem promises."""
        skip = self.problem.alignment % MAX_ALIGNMENT // dtype.itemsize
        return torch.empty(skip + count, dtype=dtype, device=self.problem.device.torch)[skip:]

    def _strided(
        self, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...]
    ) -> torch.Tensor:
        return self.empty(extent(shape, strides), dtype).fill_(torch.nan).as_strided(shape, strides)

    def _place(
        self, values: torch.Tensor, dtype: torch.dtype, strides: tuple[int, ...] = ()
    ) -> torch.Tensor:
        if not strides or strides == dense_strides(values.shape)[-len(strides) :]:
            return self.empty(values.numel(), dtype).view(values.shape).copy_(values)
        matrix = values.reshape(values.shape if len(strides) == 3 else (-1, values.shape[-1]))
        placed = self._strided(matrix.shape, dtype, strides)
        placed[_once(strides)] = matrix[_once(strides)].to(placed)
        return placed.view(values.shape)

    def _encode(self, values: torch.Tensor, of: Operand) -> torch.Tensor | QTensor:
        if of.strides:
            return self._place(values, DENSE[of.format], of.strides)
        if of.block is None or of.scale_dtype is None:
            parts = {"data": values.to(DENSE[of.format])}
        else:
            form, given = FORMATS[of.format], {}
            if form.global_range:
                needed = codecs.global_scale(values, (1, WHOLE), form.global_range)
                shape = of.global_shape or (1,) * needed.dim()
                shared = [dim for dim, size in enumerate(shape) if size == 1]
                given["global_scale"] = (
                    needed.amax(shared, keepdim=True)
                    if of.global_shape
                    else torch.ones_like(needed)
                )
            if "g_idx" in of.parts:
                shape = (*of.shape[: "g_idx" in of.per_matrix], of.shape[-1])
                indices = self._integers(of.scale_shape[-1], math.prod(shape))
                given["g_idx"] = indices.int().view(shape)
            target = Target(of.block, of.scale_dtype, of.parts, given, of.scale_shape[-1])
            parts = form.encode(values, target) | given
            if parts["scales"].shape != of.scale_shape:  # one scale for a whole stack
                parts["scales"] = parts["scales"].amax().reshape(of.scale_shape)
            parts["input_scale"] = torch.ones(
                of.shape[: "input_scale" in of.per_matrix], dtype=torch.float32, device="cpu"
            )
        on_device = {
            name: parts[name].to(self.problem.device.torch).contiguous() for name in of.parts
        }
        return QTensor(of._replace(layout=PLAIN), on_device)._in_layout(known_layouts[of.layout])

    def weight(self) -> torch.Tensor | QTensor:
        """A random weight. Making a large one takes little more than its own memory."""
        of = self.problem.weight
        large = math.prod(of.shape) > _WHOLE_VALUES
        made = with_fewer(of, ROW_STEP, 2) if large else of
        weight = self._encode(self._normal(*made.shape).mul_(self.problem.k**-0.5), made)
        return self._enlarged(weight) if large else weight

    def _draw_rows(self, target: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Fill the target with the sample's rows, in an order with no period to hide a fault."""
        rows = sample.flatten(0, -2)
        for matrix in target if target.dim() == 3 else [target]:
            for start, stop in row_ranges(*matrix.shape):
                drawn = rows[self._integers(len(rows), stop - start).to(rows.device)]
                matrix[start:stop] = drawn[:, : matrix.shape[1]]
        return target

    def _enlarged(self, sample: torch.Tensor | QTensor) -> torch.Tensor | QTensor:
        """The problem's weight. Any codes go with any scales, so each part is drawn by itself."""
        of = self.problem.weight
        if isinstance(sample, torch.Tensor):
            weight = self._strided(of.shape, sample.dtype, of.strides)
            self._draw_rows(weight[_once(of.strides)], sample)
            return weight
        parts = dict(sample.parts)
        for name, part in parts.items():
            if name in of.per_matrix:
                parts[name] = part[self._integers(len(part), of.shape[0]).to(part.device)]
            elif name not in ("input_scale", "g_idx"):
                shape = plain_parts(of)[name][0] if of.quantized else of.shape
                parts[name] = self._draw_rows(part.new_empty(shape), part)
        if of.scale_dtype in DENSE.values():  # a sample may hold just one row of scales
            parts["scales"] *= (0.5 + self._normal(*of.scale_shape).sigmoid()).to(parts["scales"])
        return QTensor(of._replace(layout=PLAIN), parts)._in_layout(known_layouts[of.layout])

    def _segments(self, distinct: int) -> tuple[list[Segment], torch.Tensor | None]:
        """The rows to compare, and offsets that have empty groups and spare rows."""
        m, groups = self.problem.m, self.problem.groups
        chosen = sorted({0, groups - 1, *self._integers(groups, MOST_GROUPS - 2).tolist()})
        if self.problem.form != "grouped":
            return [Segment(g, g * m, g * m + m, min(m, distinct)) for g in chosen], None
        used = m - (m > 4)
        ends = [*sorted(self._integers(used + 1, len(chosen) - 1).tolist()), used]
        offsets = torch.zeros(groups, dtype=torch.int32, device="cpu")
        offsets[chosen] = torch.tensor(ends, dtype=torch.int32, device="cpu")
        spans = zip(chosen, [0, *ends], ends, strict=False)
        segments = [Segment(g, a, b, min(b - a, distinct)) for g, a, b in spans if b > a]
        return segments, offsets.cummax(0).values

    def _bounded(self, size: float) -> float:
        """A size for `x`, within what its dtype can hold with room to spare."""
        limit = 1e3 if self.problem.dtype == torch.float16 else 1e15
        return min(max(size, 1 / limit), limit) if 0 < size < math.inf else 1.0

    def _fitted(self, weight: torch.Tensor | QTensor, x: torch.Tensor) -> torch.Tensor | QTensor:
        """The weight, with any static `input_scale` made to suit `x`."""
        if not self.problem.static_input_scale:
            return weight
        assert isinstance(weight, QTensor) and self.problem.act_quant is not None
        form, old = FORMATS[self.problem.act_quant], weight.parts["input_scale"]
        steps = torch.linspace(1, 2, old.numel(), dtype=torch.float32, device="cpu")
        fitting = steps * x.abs().max() / (1.5 * (form.global_range or form.largest))
        return weight.with_parts({"input_scale": fitting.reshape(old.shape).to(old)})

    def operands(
        self, weight: torch.Tensor | QTensor, distinct: int = sys.maxsize, gain: float = 1.0
    ) -> Operands:
        """Random operands around `weight`.

        At most `distinct` of each group's rows differ. `gain` multiplies `x` and the bias.
        """
        p = self.problem
        rows, columns = math.prod(p.x.shape[:-1]), p.out_shape[-1]
        if p.x.block and p.x.block[0] > 1:
            distinct = rows  # equal rows would be rounded differently
        segments, offsets = self._segments(distinct)
        twin = torch.arange(rows, device="cpu")
        for _, start, stop, count in segments:
            twin[start + count : stop] = start + self._integers(count, stop - start - count)

        def per_row(width: int) -> torch.Tensor:
            return self._normal(rows, width)[twin]

        norm = float(next(decoded_rows(weight))[1].norm(dim=1).median())
        size = self._bounded(norm and SPREAD / norm)
        sizes = torch.tensor(_ROW_SIZES, dtype=torch.float32, device="cpu")[twin % len(_ROW_SIZES)]
        x = per_row(p.k).mul_(gain * size * sizes[:, None])
        weight = self._fitted(weight, x)

        def optional(values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
            return None if dtype is None else self._place(values, dtype)

        def like_out(dtype: torch.dtype | None, size: float) -> torch.Tensor | None:
            return (
                None
                if dtype is None
                else self._place(size * per_row(columns).view(p.out_shape), dtype)
            )

        alphas = 0.6 + 0.3 * self._normal(p.groups if p.alpha == "per_group" else 1).sigmoid()
        bias = gain * self._normal(*([p.groups] if p.bias_per_group else []), p.n)
        row_scale = (0.5 + per_row(1).abs()).view(p.x.shape[:-1])
        alpha = {"one": 1.0, "float": float(alphas[0])}.get(p.alpha)
        extras = Extras(
            optional(bias, p.bias_dtype),
            alpha or self._place(alphas, torch.float32),
            None if offsets is None else self._place(offsets, torch.int32),
            optional(row_scale, torch.float32 if p.row_scale else None),
            like_out(p.residual_dtype, 1.0),
            like_out(p.saved_dtype, 4.0),
        )
        return Operands(self._encode(x.view(p.x.shape), p.x), weight, extras, segments, twin)
