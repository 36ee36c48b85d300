"""A few seeded rows, and calls of any size whose rows all repeat those.

So the right answer for a few rows settles a whole output, and serves for every M.
"""

import math

import torch

from gemm_router.check.operands import MOST_GROUPS, SPREAD, Operands, Source
from gemm_router.check.reference import Weight, effective_x, matrix_of, rows_of
from gemm_router.quant.layouts import ROW_STEP, known_layouts
from gemm_router.quant.parts import plain_parts
from gemm_router.quant.qtensor import QTensor
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, PLAIN, Operand
from gemm_router.spec.problem import Problem

# An activation is seen where it bends, saturates and is nearly straight. With one, the second row
# is the first one negated, so that it shows whatever the first one's flattened.
_ROW_SIZES = (1.0, -3.0, 0.4, 1.5)
_SIZING_ROWS = 16  # of the weight, from which the size of x is chosen


def _with_sample_shape(of: Operand, entries: int, count: int) -> Operand:
    """A quantized `x` as `[entries, count, K]`. A scale that rows share is one for them all."""

    def cut(shape: tuple[int, ...], per_row: bool) -> tuple[int, ...]:
        return shape and (min(shape[0], entries), count if per_row else 1, shape[-1])

    assert of.block is not None
    each = of.global_shape[-2:-1] > (1,) if entries > 1 else of.global_shape[:-1] == of.shape[:-1]
    return of._replace(
        shape=(entries, count, of.shape[-1]),
        layout=PLAIN,
        scale_shape=cut(of.scale_shape, of.block[0] == 1),
        global_shape=cut(of.global_shape, each and math.prod(of.global_shape) > 1),
        per_matrix=of.per_matrix if entries > 1 else (),
    )


class Sample(Source):
    """`count` rows for each batch entry. In a grouped product, `groups` has each row's group.

    `in_range` says whether an `x` could be found that gives this weight's sums a useful size.
    """

    def __init__(self, problem: Problem, weight: Weight, count: int) -> None:
        super().__init__(problem, seed=1)
        p, self.count, self._device = problem, count, problem.device.torch
        self.entries = p.groups if p.form == "batched" else 1
        self.compared = self._some_groups()
        last = len(self.compared) - 1
        self.groups = [self.compared[round(i * last / max(1, count - 1))] for i in range(count)]

        size = self._bounded(ideal := self._size_of_x(weight))
        self.in_range = size == ideal
        x = self._rows(p.k)
        if p.activation is not None and count > 1:
            x[:, 1] = x[:, 0]
        x *= x.new_tensor([[size * _ROW_SIZES[i % len(_ROW_SIZES)]] for i in range(count)])
        for dim, step in enumerate(p.x.strides, 3 - len(p.x.strides)):
            if not step:  # an expanded size has one value
                x = x.narrow(dim, 0, 1).expand(x.shape).contiguous()
        self._x = (
            self._encode(x, _with_sample_shape(p.x, self.entries, count))
            if p.x.quantized
            else x.to(self._device, DENSE[p.x.format])
        )
        self._weight = self._fitted(weight, x)

        columns, alphas = p.out_shape[-1], p.groups if p.alpha == "per_group" else 1
        self._alpha = None if p.alpha == "one" else 0.6 + 0.3 * self._normal(alphas).sigmoid()
        self._bias = self._some_bias() if p.bias_dtype else None
        self._row_scale = 0.5 + self._rows(1).abs() if p.row_scale else None
        self._residual = self._rows(columns) if p.residual_dtype else None
        self._saved = 4 * self._rows(columns) if p.saved_dtype else None

    def _rows(self, width: int) -> torch.Tensor:
        return self._normal(self.entries, self.count, width)

    def _some_bias(self) -> torch.Tensor:
        """Drawing one for each of many groups would be slow, so those not compared share a row."""
        p = self.problem
        if not p.bias_per_group:
            return self._normal(p.n)
        own = {group: row for row, group in enumerate(self.compared, 1)}
        rows = self._normal(len(own) + 1, p.n).to(self._device, p.bias_dtype)
        return rows[torch.tensor([own.get(g, 0) for g in range(p.groups)], device=self._device)]

    def _some_groups(self) -> list[int]:
        groups = self.problem.groups
        if groups == 1:
            return [0]
        most = MOST_GROUPS if self.entries > 1 else min(MOST_GROUPS, self.count // 2 + 1)
        if most == 1:
            return [groups - 1]
        return sorted({0, groups - 1, *self._integers(groups, most - 2).tolist()})

    def _size_of_x(self, weight: Weight) -> float:
        n = self.problem.n
        rows = rows_of(matrix_of(weight, self.compared[-1]), 0, min(n, ROW_STEP))
        rows = rows_of(rows, 0, min(n, _SIZING_ROWS))
        values = rows.dequantize() if isinstance(rows, QTensor) else rows.float()
        norm = float(values.norm(dim=1).median())
        return SPREAD / norm if norm else math.inf

    def order(self, m: int, first: int = 0) -> torch.Tensor:
        """Which row each of `m` rows repeats. Those from `first` on are each there, while they fit.

        The rest are drawn with no period, which could hide a fault.
        """
        order = torch.arange(first, first + min(m, self.count), device="cpu") % self.count
        if m > self.count:
            order = torch.cat([order, self._integers(self.count, m - self.count)])
        if self.problem.form == "grouped":  # sorted by group, but not within one
            used = order[: self.used_rows(m)]
            used.copy_(used[used.new_tensor(self.groups)[used].argsort(stable=True)])
        return order

    def used_rows(self, m: int) -> int:
        """A grouped call with rows to spare gets one past the last offset."""
        return m - (self.problem.form == "grouped" and m > max(4, self.count))

    def _quantized_x(self, of: Operand, order: torch.Tensor) -> QTensor:
        assert isinstance(self._x, QTensor)
        parts = {}
        for name, (shape, _) in plain_parts(of).items():
            part = self._x.parts[name]
            if name not in ("g_idx", "input_scale"):
                part = part.expand(self.entries, self.count, -1).index_select(1, order)
                part = part.view(*of.shape[:-1], -1)[tuple(map(slice, shape))]
            parts[name] = part.expand(shape).contiguous()
        plain = QTensor(of._replace(layout=PLAIN), {name: parts[name] for name in of.parts})
        return plain._in_layout(known_layouts[of.layout])

    def _extras(self, source: Source, order: torch.Tensor) -> Extras:
        p, offsets = source.problem, None
        if p.form == "grouped":
            groups = order.new_tensor(self.groups)[order[: self.used_rows(p.m)]]
            offsets = source._place(groups.bincount(minlength=p.groups).cumsum(0), torch.int32)

        def repeated(
            rows: torch.Tensor | None, dtype: torch.dtype | None, shape: tuple[int, ...]
        ) -> torch.Tensor | None:
            if rows is None or dtype is None:
                return None
            every = rows.to(self._device, dtype).index_select(1, order.to(self._device))
            return source._place(every.view(shape), dtype)

        alpha: torch.Tensor | float = 1.0
        if self._alpha is not None:
            is_float = p.alpha == "float"
            alpha = float(self._alpha) if is_float else source._place(self._alpha, torch.float32)
        bias, dtype = self._bias, p.bias_dtype
        return Extras(
            None if bias is None or dtype is None else source._place(bias, dtype),
            alpha,
            offsets,
            repeated(self._row_scale, torch.float32, p.x.shape[:-1]),
            repeated(self._residual, p.residual_dtype, p.out_shape),
            repeated(self._saved, p.saved_dtype, p.out_shape),
        )

    def call(self, source: Source, order: torch.Tensor) -> Operands:
        """The operands of a problem that differs from the sample's only in `x`'s size and place."""
        of, rows = source.problem.x, order.to(self._device)
        x = (
            self._quantized_x(of, rows)
            if isinstance(self._x, QTensor)
            else source._encode(self._x.index_select(1, rows).view(of.shape), of)
        )
        return Operands(x, self._weight, self._extras(source, order), [], rows)

    def for_reference(self) -> tuple[torch.Tensor, Weight, Extras]:
        """Each row once: the values that are multiplied, the weight and the extras."""
        problem = self.problem.with_rows(self.count)
        extras = self._extras(Source(problem, seed=0), torch.arange(self.count, device="cpu"))
        x = self._x if isinstance(self._x, QTensor) else self._x.view(problem.x.shape)
        return effective_x(problem, x, self._weight, extras), self._weight, extras
