"""The packed layout of the blockwise formats, which csrc/blockwise/records.h explains."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F

import gemm_router as gr
from gemm_router import kit
from gemm_router_cpu import memory
from gemm_router_cpu.formats import BLOCKWISE, PANEL

_ORDER = ("super_scales", "super_mins", "scales", "mins", "high", "codes")


class _Field(NamedTuple):
    """Where one part lies in a record."""

    name: str
    dtype: torch.dtype
    width: int  # of the plain part
    element: torch.dtype  # the unit in which the columns take turns
    place: slice  # in bytes


def record_values(weight: gr.Operand) -> int:
    """The values of K in one record."""
    assert weight.block is not None
    return BLOCKWISE[weight.format] or weight.block[1]


def _fields(weight: gr.Operand) -> Iterator[_Field]:
    assert weight.block is not None
    parts, values, end = kit.FORMATS[weight.format].parts, record_values(weight), 0
    for name in filter(parts.__contains__, _ORDER):
        part = parts[name]
        dtype = part.dtypes[0]
        element = torch.int16 if dtype == torch.float16 else torch.int32
        count = part.width(values) if part.span else values // weight.block[1]
        width = part.width(weight.shape[-1]) if part.span else weight.scale_shape[-1]
        start = end + -end % (PANEL * element.itemsize)
        end = start + PANEL * count * dtype.itemsize
        yield _Field(name, dtype, width, element, slice(start, end))


def _by_column(records: torch.Tensor, field: _Field) -> torch.Tensor:
    """A view of one field, as `[panel, column, record, element]`."""
    elements = records[..., field.place].view(field.element)
    return elements.view(*records.shape[:2], -1, PANEL).permute(0, 3, 1, 2)


def pack(weight: gr.Operand, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Every part in one tensor, `[panel, record, byte]`."""
    (n, k), fields = weight.shape, list(_fields(weight))
    shape = (-(-n // PANEL), -(-k // record_values(weight)), fields[-1].place.stop)
    records = memory.empty(shape, parts["codes"])
    records[..., : fields[-1].place.start] = 0  # there may be a gap between two fields
    for field in fields:
        target = _by_column(records, field)
        width = target[0, 0].nbytes // field.dtype.itemsize
        rows = parts[field.name]
        if rows.shape != (len(target) * PANEL, width) or rows.storage_offset() % 4:
            rows = F.pad(rows, (0, width - field.width, 0, -n % PANEL))
        target.copy_(rows.reshape(-1).view(field.element).view(target.shape))
    return {"codes": records}


def unpack(
    weight: gr.Operand, parts: Mapping[str, torch.Tensor], start: int, stop: int
) -> dict[str, torch.Tensor]:
    """The plain parts of those rows."""
    records, plain = parts["codes"][start // PANEL : -(-stop // PANEL)], {}
    for field in _fields(weight):
        rows = _by_column(records, field).clone(memory_format=torch.contiguous_format)
        rows = rows.view(-1).view(field.dtype).view(len(records) * PANEL, -1)
        plain[field.name] = rows[: stop - start, : field.width]
    return plain
