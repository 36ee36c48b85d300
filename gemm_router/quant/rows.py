"""Reads chosen rows of a `QTensor` in any layout, as an embedding does."""

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.layouts import KEPT_PARTS, PLAIN_LAYOUT, ROW_STEP
from gemm_router.quant.qtensor import CHUNK_VALUES, QTensor
from gemm_router.spec.formats import PLAIN, Operand, Parts
from gemm_router.torch_internals import intercepted


def _with_rows(operand: Operand, count: int) -> Operand:
    def resized(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (count, *shape[1:]) if shape else shape

    return operand._replace(shape=resized(operand.shape), scale_shape=resized(operand.scale_shape))


def _from_panels(weight: QTensor, index: torch.Tensor, height: int) -> QTensor:
    """The rows in the plain layout. Only the panels that hold them are unpacked."""
    operand, count = weight._operand, len(index)
    parts: Parts = {name: part for name, part in weight.parts.items() if name not in KEPT_PARTS}
    places = index
    if height > 1:
        chosen = index // height
        panels = {name: part.index_select(0, chosen) for name, part in parts.items()}
        parts = weight.layout.unpack(_with_rows(operand, count * height), panels, 0, count * height)
        places = torch.arange(0, count * height, height, device=index.device) + index % height
    parts = {name: part.index_select(0, places) for name, part in parts.items()}
    parts |= {name: part for name, part in weight.parts.items() if name in KEPT_PARTS}
    operand = _with_rows(operand, count)._replace(layout=PLAIN)
    if "global_scale" in parts and len(parts["global_scale"]) > 1:
        parts["global_scale"] = parts["global_scale"].index_select(0, index)
        operand = operand._replace(global_shape=tuple(parts["global_scale"].shape))
    return QTensor(operand, {name: parts[name] for name in operand.parts}, PLAIN_LAYOUT)


def decode_rows(weight: QTensor, index: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`take_rows`, on real tensors."""
    (n, k), flat = weight.shape, index.reshape(-1)
    height, block = weight.layout.panel_rows, weight._operand.block
    if block is not None and block[0] != 1:
        height = None  # a scale serves several rows
    # A layout may pad N, so selecting would not notice. A GPU is not made to wait for this.
    if (flat.is_cpu or height is None) and len(flat):
        least, most = map(int, flat.aminmax())
        if least < 0 or most >= n:
            raise IndexError(f"row {least if least < 0 else most} is outside 0 to {n - 1}")
    rows = torch.empty((len(flat), k), dtype=dtype, device=weight.device)
    if height is None:
        for start in (flat // ROW_STEP * ROW_STEP).unique().tolist():
            inside = (flat >= start) & (flat < start + ROW_STEP)
            values = weight._rows(start, min(n, start + ROW_STEP)).dequantize(dtype)
            rows[inside] = values[flat[inside] - start]
    else:
        step = max(1, 4 * CHUNK_VALUES // max(1, k * height)) if flat.is_cpu else max(1, len(flat))
        for at in range(0, len(flat), step):
            some = slice(at, at + step)
            rows[some] = _from_panels(weight, flat[some], height).dequantize(dtype)
    return rows.view(*index.shape, k)


def take_rows(weight: QTensor, index: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`weight.dequantize(dtype)[index]` for an `[N, K]` weight, without decoding the other rows.

    `index` is int32 or int64, of any shape. A row outside `0..N-1` is an `IndexError`.
    """
    if not isinstance(weight, QTensor) or len(weight.shape) != 2:
        raise InvalidRequest(f"take_rows takes an [N, K] QTensor, got {weight!r}")
    if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int32, torch.int64):
        got = getattr(index, "dtype", type(index).__name__)
        raise InvalidRequest(f"index must be an int32 or int64 tensor, got {got}")
    if not intercepted():
        return decode_rows(weight, index, dtype)
    parts = list(weight._parts.values())
    rows: torch.Tensor = torch.ops.gemm_router.take_rows.default(
        parts, index, dtype, weight._record
    )
    return rows
