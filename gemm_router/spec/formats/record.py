"""What a quantized format consists of. The core knows a format only through this record."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

WHOLE = -1  # a block that spans its dimension
Block = tuple[int, int]  # the rows and columns under one scale
Parts = dict[str, torch.Tensor]
# (parts, block, shape, dtype) -> a tensor of that dtype, which is float32 or float64
Decoder = Callable[[Mapping[str, torch.Tensor], Block, tuple[int, ...], torch.dtype], torch.Tensor]


def count_blocks(size: int, block: int) -> int:
    """The blocks that cover `size` values. The last may be short."""
    return 1 if block == WHOLE else (size + block - 1) // block


class Part(NamedTuple):
    """One tensor of the plain layout."""

    type: str  # of its numbers, by which a backend chooses its code to read them
    dtypes: tuple[torch.dtype, ...] = (torch.uint8,)  # only the scales may have several
    span: int | None = None  # columns of one row under each number, or None for one a block
    bits: int = 8  # with fewer, each row's numbers are packed into bytes
    alias: torch.dtype | None = None  # is accepted too, and viewed as uint8
    default: int | None = None  # makes a part with one number a block optional
    limit: int | None = None  # a file's numbers must be from 0 to below this

    def width(self, k: int) -> int:
        """The elements in a row of a part that has a `span`."""
        assert self.span is not None
        return count_blocks(count_blocks(k, self.span) * self.bits, 8)

    def spare(self, k: int) -> int:
        """How many more codes the last byte of a row of `k` has room for."""
        return -k * self.bits % 8 // self.bits


class Option(NamedTuple):
    """A keyword of `gr.quantize`. Each value selects a block, an optional part, or nothing."""

    values: Mapping[object, Block | str | None]
    note: str = ""  # follows the values in a refusal


class Target(NamedTuple):
    """What an encoder is asked for."""

    block: Block
    scale_dtype: torch.dtype
    parts: Collection[str]  # holds the optional parts that it must make
    given: Parts  # any of `scales`, `global_scale` and `g_idx`, which it must then use
    groups: int = 0  # that `g_idx` puts the columns in


@dataclass(frozen=True, kw_only=True)
class Format:
    """A quantized format.

    `parts` begins with `codes`, which has a number for each value, and `scales`, which has a float
    or a uint8 for each block. `encode` makes them from float32 `[..., N, K]`, for any K. It gets a
    few blocks of rows at a time, so a scale that depends on the whole matrix is given to it.
    """

    parts: Mapping[str, Part]
    blocks: tuple[Block, ...]  # the default is first
    largest: float  # the magnitude that a code has at a scale of 1
    encode: Callable[[torch.Tensor, Target], Parts]
    decode: Decoder
    options: Mapping[str, Option] = field(default_factory=dict)
    # One step of the codes, where a kernel may apply a zero point or a minimum after its sum.
    # Then even a weight of zero has a rounding error, which the check must allow.
    step: Decoder | None = None
    global_range: float | None = None  # it has a `global_scale`: the largest magnitude over this
    act_order: bool = False  # it may have `g_idx`
    narrow_scales: bool = False  # `gr.quantize` gives the scales the weight's dtype
    swizzles: bool = False  # it has the swizzled layout
    act_quant: bool = False  # `x` may have it too
    static_scale: bool = False  # as `act_quant`, it uses a weight's `input_scale`
    shares_groups: tuple[str, ...] = ()  # the `act_quant`s that round `x` in this weight's groups
    x_group: int | None = None  # those round this many values together, in place of one group
    table: tuple[float, ...] = ()  # the value of each code, where no rule gives it

    @property
    def codes(self) -> Part:
        """The part of that name."""
        return self.parts["codes"]

    @property
    def scales(self) -> Part:
        """The part of that name."""
        return self.parts["scales"]
