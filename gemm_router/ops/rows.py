"""The op that tracers see for `kit.take_rows`. Importing this defines it."""

from collections.abc import Sequence

import torch

from gemm_router.ops.library import from_parts
from gemm_router.quant import saving
from gemm_router.quant.qtensor import QTensor
from gemm_router.quant.rows import decode_rows

_library = torch.library.Library("gemm_router", "FRAGMENT")
_library.define(
    "take_rows(Tensor[] weight, Tensor index, ScalarType dtype, str record) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def _run(
    parts: Sequence[torch.Tensor], index: torch.Tensor, dtype: torch.dtype, record: str
) -> torch.Tensor:
    weight = from_parts(parts, record)
    assert isinstance(weight, QTensor)
    return decode_rows(weight, index, dtype)


def _fake(
    parts: Sequence[torch.Tensor], index: torch.Tensor, dtype: torch.dtype, record: str
) -> torch.Tensor:
    operand, _ = saving.from_record(record, parts)
    return index.new_empty((*index.shape, operand.shape[-1]), dtype=dtype)


_library.impl("take_rows", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemm_router::take_rows", _fake, lib=_library)
