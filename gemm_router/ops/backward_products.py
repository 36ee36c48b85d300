"""The backward products that are not one routed call. Only a CPU reads the offsets."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from gemm_router.device import probe, runtime
from gemm_router.device.arithmetic import has_grouped_mm, is_faster_in_float32
from gemm_router.quant.qtensor import QTensor, row_ranges
from gemm_router.routing.dispatch.run import dispatch
from gemm_router.routing.key import NO_EXTRAS, Options
from gemm_router.spec.epilogue import Extras, row_groups

# Values that are expanded at a time. A CPU wants them in cache, and an accelerator few launches.
HOST_VALUES, DEVICE_VALUES = 1 << 19, 1 << 25
_FEWEST_ROWS = 256  # of a weight's gradient, that keep a kernel at full speed
_REGULAR_ROWS = 32  # batches that are padded to a multiple of this have few sizes
_SMALL_WEIGHT = 1 << 17  # values, up to which a check costs little
_VECTOR = 8  # 16-bit values in the 16 bytes that accelerators align rows to
_MOST_GROUPS = 1023  # that `F.grouped_mm` takes


def multiply(
    x: torch.Tensor, weight: torch.Tensor, extras: Extras, options: Options, out: Any = None
) -> torch.Tensor:
    """A routed product, from inside an op."""
    y = dispatch(x, weight, extras, options, out, below_op=True)
    assert y is not None
    return y


def _on_host(t: torch.Tensor) -> bool:
    return runtime(t.device.type).on_host


def _groups(offsets: torch.Tensor) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, and those."""
    ends = offsets.tolist()
    spans = enumerate(zip([0, *ends], ends, strict=False))
    return ((group, slice(start, end)) for group, (start, end) in spans if end > start)


def _clamped(offsets: torch.Tensor, m: int) -> torch.Tensor:
    """An accelerator's offsets have not been checked."""
    return offsets.clamp(0, m).cummax(0).values


def _through_matrices(
    gradient: torch.Tensor, matrices: list[QTensor], offsets: Any, options: Options
) -> torch.Tensor:
    """`gradient @ matrix` in float32, added up over a few of the matrices' rows at a time."""
    (n, k), total = matrices[0].shape, None
    values = (HOST_VALUES if _on_host(gradient) else DEVICE_VALUES) // len(matrices)
    options = options._replace(out_dtype=torch.float32)
    for start, stop in row_ranges(n, k, values):
        each = [matrix._rows(start, stop).dequantize(gradient.dtype) for matrix in matrices]
        rows = each[0] if offsets is None else torch.stack(each)
        extras = Extras(offsets=offsets, residual=total)
        total = multiply(gradient[..., start:stop], rows.mT, extras, options, total)
    assert total is not None
    return total


def _through_groups_unread(
    gradient: torch.Tensor, weight: QTensor, offsets: torch.Tensor, options: Options
) -> torch.Tensor:
    """A few groups at a time, with the rows rotated so that theirs come first."""
    (groups, n, k), m = weight.shape, len(gradient)
    bounds, step = F.pad(_clamped(offsets, m), (1, 0)), max(1, DEVICE_VALUES // (n * k))
    total, every = gradient.new_zeros(m, k), torch.arange(m, device=gradient.device)
    for first in range(0, groups, step):
        last, order = min(groups, first + step), (every + bounds[first]) % m
        matrices = [weight._matrix(group) for group in range(first, last)]
        ends = bounds[first + 1 : last + 1] - bounds[first]
        found = _through_matrices(gradient.index_select(0, order), matrices, ends, options)
        total.index_add_(0, order, found.to(total.dtype))  # the other groups' rows are zero
    return total


def through_qtensor(
    gradient: torch.Tensor, weight: QTensor, offsets: torch.Tensor | None, options: Options
) -> torch.Tensor:
    """`gradient @ weight`. Scales run along K, so no quantized kernel can sum along N."""
    shape = (*gradient.shape[:-1], weight.shape[-1])
    if not gradient.numel() * shape[-1]:
        return gradient.new_zeros(shape)
    if len(weight.shape) == 2:
        return _through_matrices(gradient, [weight], None, options).to(gradient.dtype)
    if offsets is not None and not _on_host(gradient):
        return _through_groups_unread(gradient, weight, offsets, options)
    total = gradient.new_zeros(shape)
    batch = enumerate(range(len(gradient)))
    for index, rows in batch if offsets is None else _groups(offsets):
        total[rows] = _through_matrices(gradient[rows], [weight._matrix(index)], None, options)
    return total


def _unrouted(out: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`gradient.T @ x` by torch's own product, on a CPU.

    The number of rows is this product's K, and the router checks a kernel for each new K. That
    takes as long as the product does, so counts that change at every step come here.
    """
    if not is_faster_in_float32(probe(x.device), x.dtype):
        return torch.mm(gradient.mT, x, out=out)
    wide = x.float()
    for start, stop in row_ranges(*out.shape):
        out[start:stop] = gradient[:, start:stop].float().mT @ wide
    return out


def over_rows(gradient: torch.Tensor, x: torch.Tensor, options: Options) -> torch.Tensor:
    """`gradient.T @ x`, for matrices or batches of them."""
    if x.dim() > 2 or not _on_host(x):
        return multiply(gradient.mT, x.mT, NO_EXTRAS, options)
    (m, n), k = gradient.shape, x.shape[1]
    if m % _REGULAR_ROWS and n * k > _SMALL_WEIGHT:
        return _unrouted(x.new_empty(n, k), gradient, x)
    step = max(k, _FEWEST_ROWS)
    if n <= step or x.dtype == torch.float32:
        return multiply(gradient.mT, x.mT, NO_EXTRAS, options)
    # A CPU's 16-bit kernels copy the transposed gradient. A slice of it is no larger than x.
    out = x.new_empty(n, k)
    for some, target in zip(gradient.split(step, 1), out.split(step), strict=True):
        multiply(some.mT, x.mT, NO_EXTRAS, options, target)
    return out


def _over_tiles(
    gradient: torch.Tensor, x: torch.Tensor, ends: torch.Tensor, options: Options
) -> torch.Tensor:
    """Cuts each group into tiles of one height, of which no offsets make over twice the groups."""
    (m, n), k, groups = gradient.shape, x.shape[1], len(ends)
    height = -(-m // (groups * _VECTOR)) * _VECTOR
    tiles = (m + groups * (height - 1)) // height
    starts = F.pad(ends[:-1], (1, 0))
    counts = (ends - starts + (height - 1)) // height
    last_tiles = counts.cumsum(0)
    owners = row_groups(last_tiles, tiles).clamp_(max=groups - 1)
    shifts = (last_tiles - counts) * height - starts  # from a group's rows to their places
    rows = torch.arange(tiles * height, device=x.device).view(tiles, height) - shifts[owners, None]
    spare = (rows >= ends[owners, None]).unsqueeze(-1)
    gradient, x = (t[rows.clamp(max=m - 1)].masked_fill_(spare, 0) for t in (gradient, x))
    out, options = x.new_empty(groups, n, k), options._replace(out_dtype=torch.float32)
    for start, stop in row_ranges(n, tiles * k, DEVICE_VALUES):
        each = multiply(gradient[..., start:stop].mT, x.mT, NO_EXTRAS, options)
        out[:, start:stop] = each.new_zeros(groups, stop - start, k).index_add_(0, owners, each)
    return out


def over_groups(
    gradient: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, options: Options
) -> torch.Tensor:
    """`gradient.T @ x` for each group's rows."""
    (m, n), k = gradient.shape, x.shape[1]
    if not m * n * k:
        return x.new_zeros(len(offsets), n, k)
    if not _on_host(x):
        ends, fits = _clamped(offsets, m), len(offsets) <= _MOST_GROUPS and not (n | k) % _VECTOR
        gradient, x = gradient.contiguous(), x.contiguous()
        aligned = all(t.storage_offset() % _VECTOR == 0 for t in (gradient, x))
        if has_grouped_mm(probe(x.device), x.dtype) and fits and aligned:
            return F.grouped_mm(gradient.mT, x, offs=ends)
        return _over_tiles(gradient, x, ends, options)
    out, busy = x.new_empty(len(offsets), n, k), dict(_groups(offsets))
    for group, target in enumerate(out):
        if (rows := busy.get(group)) is None:
            target.zero_()
        else:
            _unrouted(target, gradient[rows], x[rows])
    return out
