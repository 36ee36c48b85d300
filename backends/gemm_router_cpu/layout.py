"""The packed layout: panels of sixteen output columns, in the order that the kernels read them.

A weight's row is cut into 32-bit words. A panel holds word 0 of its sixteen rows, which is one
cache line, then word 1, and so on. Scales and zero points are arranged likewise, in their own
dtype, unless one scale serves many rows. N is padded to a panel, and K to eight values.
`records.py` arranges the panels of the blockwise formats.
"""

from collections.abc import Mapping

import torch

import gemm_router as gr
from gemm_router_cpu import memory, records
from gemm_router_cpu.formats import BLOCKWISE, FORMATS, PANEL

K_STEP = 8
_MOST_PADDING = 1.05


def require_little_padding(weight: gr.Operand) -> None:
    """Refuse a weight that is too small or ragged to be worth packing."""
    n, k = weight.shape[-2:]
    step = records.record_values(weight) if weight.format in BLOCKWISE else K_STEP
    padded = (n + -n % PANEL) * (k + -k % step)
    gr.require(padded <= _MOST_PADDING * n * k, "packing it would add over 5%")


def _to_panels(rows: torch.Tensor) -> torch.Tensor:
    if len(rows) % PANEL:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % PANEL))
    panels = rows.unflatten(0, (-1, PANEL)).transpose(1, 2)
    return PANELS.empty(tuple(panels.shape), rows).copy_(panels)


def _from_panels(panels: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    rows = panels[start // PANEL : -(-stop // PANEL)].transpose(1, 2)
    return rows.clone(memory_format=torch.contiguous_format).flatten(0, 1)[: stop - start]


class Panels(gr.Layout):
    """See the module."""

    name = "cpu-panels-1"
    panel_rows = PANEL

    def empty(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        return memory.empty(shape, like)

    def pack(
        self, weight: gr.Operand, parts: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        (n, k), main = weight.shape, "codes" if weight.quantized else "data"
        padded_k, values = k + -k % K_STEP, parts[main]
        require_little_padding(weight)
        if weight.format in BLOCKWISE:
            return records.pack(weight, parts)
        width = padded_k * FORMATS[weight.format].bits // 8 // values.element_size()
        if values.stride() != (width, 1) or values.shape[1] < width or values.storage_offset() % 4:
            values = values.new_zeros(n, width)
            values[:, : parts[main].shape[1]] = parts[main]
        arrange = _to_panels if weight.block and weight.block[0] == 1 else torch.clone
        rest = {name: arrange(part) for name, part in parts.items() if name != main}
        return {main: _to_panels(values.view(torch.int32))} | rest

    def unpack(
        self, weight: gr.Operand, parts: Mapping[str, torch.Tensor], start: int, stop: int
    ) -> dict[str, torch.Tensor]:
        if weight.format in BLOCKWISE:
            return records.unpack(weight, parts, start, stop)
        form, main = FORMATS[weight.format], "codes" if weight.quantized else "data"
        width = -(-weight.shape[1] * form.bits // 8) // form.storage.itemsize
        plain = {main: _from_panels(parts[main], start, stop).view(form.storage)[:, :width]}
        if weight.block and weight.block[0] != 1:
            height = weight.block[0]
            rows = slice(start // height, -(-stop // height)) if height > 0 else slice(None)
            return plain | {"scales": parts["scales"][rows]}
        return plain | {
            n: _from_panels(part, start, stop) for n, part in parts.items() if n != main
        }


PANELS = Panels()
