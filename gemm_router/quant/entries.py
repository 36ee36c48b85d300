"""The tensors that a checkpoint stores for one layer, each checked as it is read."""

from collections.abc import Mapping

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant.parts import describe_parts
from gemm_router.quant.saving import check_values
from gemm_router.spec.formats import DENSE, Operand, Parts, wrapped

_NOT_THE_WEIGHTS = ("bias", "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")
FLOATS = tuple(DENSE.values())
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
Layer = tuple[Operand, Parts]


def expanded(values: torch.Tensor) -> Layer:
    """A layer that no format can hold, as its float32 values."""
    return wrapped(values.dtype, values.shape), {"data": values}


class Entries:
    """A layer's entries. It knows which were read, so that none can be ignored."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], scheme: str, size: int | None) -> None:
        self._unread = {name: t for name, t in tensors.items() if name not in _NOT_THE_WEIGHTS}
        self._scheme, self._read = scheme, dict[str, torch.Tensor]()
        self.group_size = size

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def fault(self, text: str) -> InvalidRequest:
        read = ", ".join(f"{name} {list(t.shape)}" for name, t in self._read.items())
        return InvalidRequest(f"{self._scheme} checkpoint: {text}" + (read and f" (read: {read})"))

    def take(
        self, name: str, *dtypes: torch.dtype, shape: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        if name not in self._unread:
            raise self.fault(f"the entry {name!r} is missing")
        t = self._unread.pop(name)
        if not isinstance(t, torch.Tensor) or t.dtype not in dtypes:
            found = getattr(t, "dtype", type(t).__name__)
            raise self.fault(f"{name} is {found}, not {' or '.join(map(str, dtypes))}")
        if shape is not None and t.shape != shape:
            raise self.fault(f"{name} has shape {list(t.shape)}, not {list(shape)}")
        self._read[name] = t.detach()
        return self._read[name]

    def matrix(self, name: str, *dtypes: torch.dtype, scales: bool = False) -> torch.Tensor:
        t = self.scales(name, *dtypes, signed=True) if scales else self.take(name, *dtypes)
        if t.dim() not in (2, 3):
            raise self.fault(f"{name} has shape {list(t.shape)}, which is no matrix or stack")
        return t

    def scales(self, name: str, *dtypes: torch.dtype, signed: bool = False) -> torch.Tensor:
        """Zero is allowed, for a group of zeros. AutoRound gives integers `signed` scales."""
        t = self.take(name, *dtypes)
        if t.is_meta or not t.numel():
            return t
        if t.dtype in (torch.uint8, E8M0):
            valid = int(t.view(torch.uint8).max()) < 0xFF
        elif t.dtype == E4M3:  # 0x7F is NaN, 0x80 is -0, and the negative numbers follow
            bits = t.view(torch.uint8)
            valid = int(bits.max()) < 0x7F or bool(((bits < 0x7F) | (bits == 0x80)).all())
        else:
            least, most = t.aminmax()
            valid = bool(least.isfinite() & most.isfinite()) and (signed or bool(least >= 0))
        if not valid:
            raise self.fault(
                f"{name} holds a scale that is {'' if signed else 'negative or '}not finite"
            )
        return t

    def optional(self, name: str, part: str, *, divides: bool = False, zero: bool = False) -> Parts:
        """A scale for a whole weight or input. It is positive, unless it may be `zero`."""
        if name not in self:
            return {}
        stored = self.take(name, *FLOATS).float()
        scale = stored.reciprocal() if divides else stored
        if not scale.is_meta:
            wrong = ~(stored.isfinite() & scale.isfinite() & (scale >= 0 if zero else scale > 0))
            if wrong.any():
                raise self.fault(f"{name} holds {stored[wrong][:4].tolist()}, which cannot scale")
        return {part: scale}

    def build(self, name: str, parts: Parts, *, odd: bool = False) -> Layer:
        try:
            operand, parts = describe_parts(name, parts, spare=int(odd))
            check_values(operand, parts)
        except InvalidRequest as error:
            raise self.fault(str(error)) from None
        if self.group_size is not None and not name.startswith("int"):
            raise self.fault(f"group_size is for integer codes, and these are {name}")
        return operand, {key: part.contiguous() for key, part in parts.items()}

    def finish(self) -> None:
        for name in self._unread:
            cure = "; multiply x by it, and leave it out" * (name == "pre_quant_scale")
            raise self.fault(f"the entry {name!r} is unknown, and ignoring it would be wrong{cure}")
