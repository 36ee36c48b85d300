"""`QTensor`: a quantized or packed tensor."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant import checkpoints, gguf, joining, saving
from gemm_router.quant.layouts import (
    KEPT_PARTS,
    PLAIN_LAYOUT,
    ROW_STEP,
    SWIZZLED_LAYOUT,
    Layout,
    known_layouts,
)
from gemm_router.quant.parts import check_part, describe_parts
from gemm_router.spec.formats import DENSE, FORMATS, PLAIN, SWIZZLED, Operand, Parts, wrapped

CHUNK_VALUES = 1 << 18  # decoded at a time, so that the work stays in cache


def row_ranges(n: int, k: int, values: int = CHUNK_VALUES) -> Iterator[tuple[int, int]]:
    """Ranges that cover `n` rows, each with about `values` values."""
    step = ROW_STEP * max(1, values // (ROW_STEP * max(1, k)))
    return ((start, min(n, start + step)) for start in range(0, n, step))


class QTensor:
    """A quantized or packed tensor: a format, a layout, and the tensors that hold it.

    Make one with `gr.quantize`, `gr.pack`, `from_parts`, `from_checkpoint` or `from_state_dict`.
    Nothing derived from the parts' values is cached, so writing into a part takes effect.
    """

    _held: "QTensor | None" = None  # in a layer's weight, the bare one that it wraps

    def __init__(self, operand: Operand, parts: Parts, layout: Layout | None = None) -> None:
        # With a layout as the default, torch 2.11 could not trace this.
        self._layout = PLAIN_LAYOUT if layout is None else layout
        self._operand, self._parts = operand, parts
        self._record = saving.to_record(operand, tuple(parts))
        self._identity = (self._record, operand.shape)
        self._forms = {name: (part.shape, part.dtype) for name, part in parts.items()}

    @classmethod
    def from_parts(
        cls,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        zeros: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
        input_scale: torch.Tensor | float | None = None,
        swizzled: bool = False,
        **others: torch.Tensor,
    ) -> Self:
        """Wrap raw tensors. It copies nothing, never synchronises, and can be traced.

        4-bit codes are uint8 `[..., N, K/2]`, with the even element in the low nibble. Scales
        multiply, and their shape, `[..., N, groups]`, gives the group size. `zeros` is uint8, in
        the scales' shape. Any other part that the format has goes by its name.
        """
        if "g_idx" in others:  # its values must be checked, which would synchronise
            raise InvalidRequest("from_parts takes no g_idx; use from_checkpoint")
        raw = {"codes": check_part("codes", codes), "scales": scales, **others}
        for name, part in (
            ("zeros", zeros),
            ("global_scale", global_scale),
            ("input_scale", input_scale),
        ):
            if isinstance(part, int | float):
                raw[name] = torch.full((), part, dtype=torch.float32, device=codes.device)
            elif part is not None:
                raw[name] = part
        layout = SWIZZLED_LAYOUT if swizzled else PLAIN_LAYOUT
        return cls(*describe_parts(format, raw, layout=layout.name), layout)

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, torch.Tensor], scheme: str, *, group_size: int | None = None
    ) -> Self:
        """Read one layer's entries, keyed by their suffix on disk. No value is rounded again.

        `scheme` is `gptq`, `gptq_v2`, `awq`, `compressed-tensors`, `modelopt`, `fp8`, `mxfp4` or
        `bitsandbytes`. A layer that no quantized format can hold comes back as `f32`.
        `group_size` is the config's, for integer codes; -1 is a whole row, and a stored `g_idx`
        outranks it. Without it the size is inferred from the shapes, which a short last group can
        make ambiguous.
        """
        return cls(*checkpoints.read(tensors, scheme, group_size))

    @classmethod
    def from_gguf(cls, data: torch.Tensor, type: str) -> Self:
        """Copy a GGUF tensor's blocks, uint8 `[..., N, bytes]`. No value is rounded again.

        `type` is `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1`, `Q8_0`, `Q2_K` to `Q6_K`, `IQ4_NL`, `IQ4_XS` or
        `MXFP4`.
        """
        return cls(*gguf.read(data, type))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, torch.Tensor], prefix: str = "") -> Self:
        """The inverse of `state_dict`. Entries without the prefix are ignored."""
        return cls(*saving.from_state(state, prefix))

    @classmethod
    def cat(cls, shards: Sequence["QTensor"]) -> Self:
        """Join along N, in the plain layout. Every weight keeps its exact value.

        `input_scale` is the largest of the shards'.
        """
        if not isinstance(shards, list | tuple) or not all(isinstance(s, QTensor) for s in shards):
            raise InvalidRequest(f"cat takes a list of QTensors, got {shards!r}")
        plain = [shard._in_layout(PLAIN_LAYOUT) for shard in shards]
        return cls(*joining.join([(shard._operand, shard._parts) for shard in plain]))

    @classmethod
    def _dense(cls, data: torch.Tensor) -> Self:
        return cls(wrapped(data.dtype, data.shape), {"data": data.detach()})

    @property
    def shape(self) -> torch.Size:
        """The shape of its values."""
        return torch.Size(self._operand.shape)

    @property
    def format(self) -> str:
        """A quantized format, or `f32`, `f16` or `bf16` for a packed dense weight."""
        return self._operand.format

    @property
    def layout(self) -> Layout:
        """How the parts are arranged. It compares equal to its name."""
        return self._layout

    @property
    def device(self) -> torch.device:
        """Where its parts are."""
        return next(iter(self._parts.values())).device

    @property
    def parts(self) -> Mapping[str, torch.Tensor]:
        """Every tensor that it holds, by name."""
        return MappingProxyType(self._parts)

    @property
    def input_scale(self) -> torch.Tensor | None:
        """The static scale that `act_quant` gives `x`, if the weight has one."""
        return self._parts.get("input_scale")

    @property
    def nbytes(self) -> int:
        """The size of all its parts."""
        return sum(part.nbytes for part in self._parts.values())

    def with_parts(self, mapping: Mapping[str, torch.Tensor]) -> "QTensor":
        """The same tensor around other parts, uncopied. Parts left out of `mapping` are shared."""
        self._check_forms({name: check_part(name, part) for name, part in mapping.items()})
        parts = self._parts | dict(mapping)
        if len({part.device for part in parts.values()}) > 1:
            places = ", ".join(f"{name} on {part.device}" for name, part in parts.items())
            raise InvalidRequest(f"the parts are on different devices: {places}")
        return QTensor(self._operand, parts, self._layout)

    def to(self, device: torch.device | str | int) -> "QTensor":
        """On `device`. A backend's layout belongs to its device, so the result is plain."""
        if not isinstance(device, torch.device | str | int):
            raise InvalidRequest(f"to() takes a device, got {device!r}; for a dtype, dequantize")
        if torch.empty(0, device=device).device == self.device:
            return self
        source = self if self._layout.name == SWIZZLED else self._in_layout(PLAIN_LAYOUT)
        return source._map(lambda part: part.to(device))

    def copy_(self, other: "QTensor | torch.Tensor") -> Self:
        """Take another's value at the same addresses. Only its layout and device may differ."""
        if isinstance(other := unwrapped(other), torch.Tensor) and self.format in DENSE:
            other = QTensor._dense(other.to(DENSE[self.format]))
        if not isinstance(other, QTensor):
            raise InvalidRequest(f"copy_ takes a QTensor, got {type(other).__name__}; quantize it")
        if other._parts is self._parts:
            return self
        for field, mine, theirs in zip(Operand._fields, self._operand, other._operand, strict=True):
            if mine != theirs and field not in ("layout", "block"):  # scale_shape settles the block
                raise InvalidRequest(f"cannot copy a QTensor with {field} {theirs} into {mine}")
        source = other.to(self.device)._in_layout(self._layout)
        for name, part in self._parts.items():
            part.copy_(source._parts[name].reshape(part.shape))
        return self

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Its values, as a new dense tensor."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InvalidRequest(f"dtype={dtype!r} is not a floating-point dtype")
        plain = self._in_layout(PLAIN_LAYOUT)
        name, shape, _, block, *_ = plain._operand
        if block is None:
            return plain._parts["data"].to(dtype, copy=True)
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return FORMATS[name].decode(plain._parts, block, shape, wide).to(dtype)

    def state_dict(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """Plain parts and a versioned header, all tensors, for `torch.save` or safetensors."""
        plain = self._in_layout(PLAIN_LAYOUT)
        return saving.to_state(plain._operand, plain._parts, prefix)

    def _check_forms(self, parts: Mapping[str, torch.Tensor]) -> None:
        """Refuse parts, its own among them, whose shape or dtype is not what it was made with."""
        for name, part in parts.items():
            if name not in self._forms:
                raise InvalidRequest(f"no part {name!r}; it has {', '.join(self._forms)}")
            if (part.shape, part.dtype) != self._forms[name]:
                shape, dtype = self._forms[name]
                raise InvalidRequest(
                    f"{name} is {part.dtype} {list(part.shape)}, not {dtype} {list(shape)}"
                )

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QTensor":
        parts = {name: change(part) for name, part in self._parts.items()}
        return QTensor(self._operand, parts, self._layout)

    def _matrix(self, index: int) -> "QTensor":
        """One matrix of a stack, as a view."""
        parts = {}
        for name, part in self._parts.items():
            shared = part.dim() == 0 or (name == "g_idx" and part.dim() == 1)
            parts[name] = part if shared else part[index if len(part) > 1 else 0]
        of = self._operand
        operand = of._replace(
            shape=of.shape[1:],
            scale_shape=of.scale_shape[1:],
            global_shape=of.global_shape[1:],
            per_matrix=(),
        )
        return QTensor(operand, parts, self._layout)

    def _split_parts(self) -> tuple[Parts, Parts]:
        kept = {name: part for name, part in self._parts.items() if name in KEPT_PARTS}
        return {name: part for name, part in self._parts.items() if name not in kept}, kept

    def _rows(self, start: int, stop: int) -> "QTensor":
        """Rows of one matrix, in the plain layout. `start` is a multiple of `ROW_STEP`."""
        own, kept = self._split_parts()
        parts = self._layout.unpack(self._operand, own, start, stop) | kept
        if "global_scale" in parts and len(parts["global_scale"]) > 1:
            parts["global_scale"] = parts["global_scale"][start:stop]
        operand = self._operand._replace(
            shape=(stop - start, self._operand.shape[1]),
            layout=PLAIN,
            scale_shape=tuple(parts["scales"].shape) if "scales" in parts else (),
            global_shape=tuple(parts["global_scale"].shape) if "global_scale" in parts else (),
        )
        return QTensor(operand, {name: parts[name] for name in operand.parts})

    def _in_layout(self, layout: Layout) -> "QTensor":
        """The same value in another layout. Raises `Unsupported` if that layout declines it."""
        if layout.name == self._layout.name:
            return self
        if len(self._operand.shape) == 3:
            count, parts = self._operand.shape[0], {}
            for index in range(count):
                for name, part in self._matrix(index)._in_layout(layout)._split_parts()[0].items():
                    if not index:
                        parts[name] = layout.empty((count, *part.shape), part)
                    parts[name][index] = part
        else:
            plain = self._rows(0, self._operand.shape[0])
            parts = layout.pack(plain._operand, plain._split_parts()[0])
        known_layouts[layout.name] = layout
        parts = {name: part.contiguous() for name, part in parts.items()} | self._split_parts()[1]
        return QTensor(self._operand._replace(layout=layout.name), parts, layout)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QTensor":
        return self._map(lambda part: copy.deepcopy(part, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor.from_state_dict, (self.state_dict(),)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        # Modules with a fused path that reads a child's weight, such as TransformerEncoderLayer,
        # leave that path when the weight defines this.
        return NotImplemented

    def __repr__(self) -> str:
        return f"QTensor({self.format}, {list(self.shape)}, {self._layout}, on {self.device})"


def unwrapped(t: Any) -> Any:
    """A layer's weight as the bare `QTensor` that routing and kernels take, or else `t`."""
    return t._held if isinstance(t, QTensor) and t._held is not None else t


def wrap_parts(operand: Operand, parts: Mapping[str, torch.Tensor]) -> QTensor:
    """The `QTensor` that `operand` describes, for a pass that has made its parts. No checks."""
    ordered = {name: parts[name] for name in operand.parts}
    return QTensor(operand, ordered, known_layouts[operand.layout])


def decoded_rows(
    weight: torch.Tensor | QTensor, group: int = 0, values: int = CHUNK_VALUES
) -> Iterator[tuple[slice, torch.Tensor]]:
    """One matrix of any weight, about `values` at a time: which rows, and those as float32."""
    if len(weight.shape) == 3:
        weight = weight._matrix(group) if isinstance(weight, QTensor) else weight[group]
    for start, stop in row_ranges(weight.shape[0], weight.shape[1], values):
        if isinstance(weight, QTensor):
            yield slice(start, stop), weight._rows(start, stop).dequantize()
        else:
            yield slice(start, stop), weight[start:stop].float()
