"""How a tensor's parts are arranged in memory. The core owns `plain` and `swizzled`."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from gemm_router.errors import require
from gemm_router.spec.formats import FORMATS, PLAIN, SWIZZLED, Operand, can_swizzle, count_blocks

ROW_STEP = 128  # a row range starts on a multiple of this, so it never cuts a block of scales
# These keep their plain form in every layout, and never reach `pack` or `unpack`.
KEPT_PARTS = ("global_scale", "input_scale", "g_idx")


class Layout:
    """A backend's own arrangement of a weight.

    Both methods see one `[N, K]` matrix; the router stacks the parts of experts. A dense matrix
    has one plain part, `data`. `name` carries a version: change it with the arrangement.

    Set `panel_rows` if the first dimension of every part counts runs of that many rows, wherever
    each row has scales of its own. Single rows can then be read without unpacking the others.
    """

    name: str
    panel_rows: int | None = None

    def pack(self, weight: Operand, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """New, contiguous parts from the plain ones. Raise `Unsupported` to decline."""
        raise NotImplementedError

    def unpack(
        self, weight: Operand, parts: Mapping[str, torch.Tensor], start: int, stop: int
    ) -> dict[str, torch.Tensor]:
        """The plain parts of rows `start` to `stop`. `start` is a multiple of 128."""
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        """Memory for a stack of parts like the one given. Override it to place that memory."""
        return like.new_empty(shape)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<layout {self.name}>"

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, Layout) else other)

    def __hash__(self) -> int:
        return hash(self.name)


class _Plain(Layout):
    name = PLAIN
    panel_rows = 1

    def pack(self, weight: Operand, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(parts)

    def unpack(
        self, weight: Operand, parts: Mapping[str, torch.Tensor], start: int, stop: int
    ) -> dict[str, torch.Tensor]:
        height, rows = weight.block[0] if weight.block else 1, slice(start, stop)
        if height == 1:
            return {name: part[rows] for name, part in parts.items()}
        blocks = slice(None) if height < 0 else slice(start // height, count_blocks(stop, height))
        kinds = FORMATS[weight.format].parts
        return {name: part[rows if kinds[name].span else blocks] for name, part in parts.items()}


def swizzled_size(rows: int, columns: int) -> int:
    """The bytes of one matrix's swizzled scales."""
    return count_blocks(rows, 128) * count_blocks(columns, 4) * 512


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """One-byte scales `[..., rows, columns]` as the swizzled layout has them, `[..., bytes]`."""
    *stack, rows, columns = scales.shape
    padded = F.pad(scales, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(*stack, count_blocks(rows, 128), 4, 32, count_blocks(columns, 4), 4)
    return tiles.transpose(-4, -2).flatten(-5)


class _Swizzled(Layout):
    """Plain codes, and one-byte scales in the tiles of 128 rows by 4 that tensor cores read."""

    name = SWIZZLED

    def pack(self, weight: Operand, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        require(can_swizzle(weight), f"{weight.format} has no swizzled layout")
        return {"codes": parts["codes"], "scales": swizzle(parts["scales"])}

    def unpack(
        self, weight: Operand, parts: Mapping[str, torch.Tensor], start: int, stop: int
    ) -> dict[str, torch.Tensor]:
        rows, columns = weight.scale_shape
        tiles = parts["scales"].reshape(count_blocks(rows, 128), count_blocks(columns, 4), 32, 4, 4)
        padded = (
            tiles[start // 128 : count_blocks(stop, 128)].transpose(1, 3).flatten(3).flatten(0, 2)
        )
        return {"codes": parts["codes"][start:stop], "scales": padded[: stop - start, :columns]}


PLAIN_LAYOUT, SWIZZLED_LAYOUT = _Plain(), _Swizzled()

# Every layout that a tensor has had in this process. A traced graph holds only the name.
known_layouts: dict[str, Layout] = {PLAIN: PLAIN_LAYOUT, SWIZZLED: SWIZZLED_LAYOUT}
