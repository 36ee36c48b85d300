"""What follows the product: its run-time operands, and its definition in torch operations."""

from typing import Any, NamedTuple, Self

import torch

from gemm_router.spec.activations import DGLU, POINTWISE, Activation


class _Unpacked(NamedTuple):
    bias: torch.Tensor | None = None
    alpha: float | torch.Tensor = 1.0
    offsets: torch.Tensor | None = None
    row_scale: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    saved: torch.Tensor | None = None


class Extras(_Unpacked):
    """A call's run-time operands, apart from `x` and the weight.

    A kernel gets them contiguous and on its device. `bias` is `[N]` or `[groups, N]`. `alpha` is
    the user's alone: a float, or float32 `[1]` or `[groups]`. `offsets` is int32 `[groups]`.
    `row_scale` is float32, shaped as `x` without K. `residual` and `saved` are shaped as `out`.

    It will always unpack into those six. As in `os.stat_result`, a later field can be read only by
    name. It is None unless the backend declares its feature.
    """

    # A later field is listed here, declared with a default of None, and set through `_replace`.
    _later_fields: tuple[str, ...] = ()

    def _asdict(self) -> dict[str, Any]:
        values = dict(zip(self._fields, self, strict=False))
        for name in self._later_fields:
            values[name] = getattr(self, name)
        return values

    def _replace(self, **changes: Any) -> Self:
        values = self._asdict() | changes
        new = type(self)(*[values.pop(name) for name in self._fields])
        for name, value in values.items():
            if name not in self._later_fields:
                raise ValueError(f"Extras has no field {name!r}")
            setattr(new, name, value)
        return new


def row_groups(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Each row's group, without synchronising. A row past the last end gets `len(offsets)`."""
    index = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), index, right=True)


def activate(pre: torch.Tensor, activation: Activation, saved: torch.Tensor | None) -> torch.Tensor:
    """`activation(pre)`."""
    if activation is None:
        return pre
    if isinstance(activation, str):
        return POINTWISE[activation](pre)
    if isinstance(activation, DGLU):
        assert saved is not None
        return activation(pre, saved.to(pre.dtype))
    return activation(pre)


def apply_epilogue(product: torch.Tensor, activation: Activation, extras: Extras) -> torch.Tensor:
    """`row_scale * activation(alpha * product + bias) + residual`, in the product's dtype."""
    bias, alpha, offsets, row_scale, residual, saved = extras
    y, spare = product, None
    if offsets is not None:
        group = row_groups(offsets, y.shape[0])
        spare, group = (group == len(offsets))[:, None], group.clamp(max=len(offsets) - 1)
        if bias is not None and bias.dim() == 2:
            bias = bias[group]
        if isinstance(alpha, torch.Tensor) and alpha.numel() > 1:
            alpha = alpha[group, None]
    elif bias is not None and bias.dim() == 2:
        bias = bias[:, None]
    if isinstance(alpha, torch.Tensor) or alpha != 1:
        y = y * alpha
    if bias is not None:
        y = y + bias
    y = activate(y, activation, saved)
    if row_scale is not None:
        y = y * row_scale.reshape(*y.shape[:-1], 1)
    if residual is not None:
        y = y + residual
    return y if spare is None else y.masked_fill(spare, 0)
