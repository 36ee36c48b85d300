"""`QParameter`: a `QTensor` that a module can hold as a parameter.

`QTensor` itself is no tensor: it must be cheap to make on every call, and backends tell it from a
dense operand by that. So only layers hold this class, and kernels get the `QTensor` inside it.

It has no `__tensor_flatten__`, on purpose. Dynamo then reads its parts as any object's attributes,
while the guards and unwrapping of a traceable subclass would cost more than a small product does.
"""

import copy
import sys
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from gemm_router.errors import InvalidRequest, warn_once
from gemm_router.nn.expanded import Expanded, run_expanded
from gemm_router.ops.pack import pack
from gemm_router.ops.route import route
from gemm_router.quant.qtensor import QTensor
from gemm_router.quant.quantize import quantize
from gemm_router.spec.formats import DENSE, FORMATS
from gemm_router.torch_internals import as_subclass, compiling


class _BytesPerValue(float):
    """Times a number of values, it gives a whole number of bytes."""

    def __mul__(self, count: float) -> float:
        return round(float(self) * count) if isinstance(count, int) else float(self) * count

    __rmul__ = __mul__


class QParameter(QTensor, Expanded):  # type: ignore[misc, override]
    """To torch, a frozen parameter of `dtype` with the weight's values.

    `F.linear` routes it. Other operations see a temporary dense copy, and what they write into it
    is stored. As `nn.Parameter`'s, its constructor takes `data` and `requires_grad`, since tools
    that move parameters call `type(parameter)(moved)`.
    """

    _is_param = True  # what `isinstance(t, nn.Parameter)` asks of a subclass
    _held: QTensor
    _dtype: torch.dtype

    def __new__(
        cls, data: Any, requires_grad: bool = False, dtype: torch.dtype | None = None
    ) -> Any:
        if not isinstance(data, QTensor):
            return nn.Parameter(data, requires_grad)
        dtype = DENSE.get(data.format) or dtype or getattr(data, "dtype", torch.float32)
        # `torch.jit.save` crashes on a tensor with no memory at all, so it has one NaN.
        with torch.inference_mode(False):
            nan = torch.full((), torch.nan, dtype=dtype, device=data.device)
            self = as_subclass(cls, nan.expand(data.shape))
        held = data._held if isinstance(data, QParameter) else data
        vars(self).update(vars(held), _held=held, _dtype=dtype)
        return self

    def __init__(self, *_: object, **__: object) -> None:
        pass

    # Dynamo can follow these, and not torch's own.
    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """That of the `x` that it is meant for, and of its dense copies."""
        return self._dtype

    @property
    def ndim(self) -> int:  # type: ignore[override]
        """2, or 3 for a stack."""
        return len(self._operand.shape)

    def dim(self) -> int:
        """`ndim`."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one of its sizes."""
        return self.shape if dim is None else self.shape[dim]

    @property
    def layout(self) -> Any:  # type: ignore[override]
        """As a `QTensor`'s. torch has the same name for sparsity, so its own code gets that."""
        if not compiling() and sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            return torch.strided
        return self._layout

    def element_size(self) -> Any:
        """The bytes that it takes for each value, scales included, so that footprints are true."""
        return _BytesPerValue(self.nbytes / max(1, self.shape.numel()))

    def data_ptr(self) -> int:
        """Its first part's, by which tools tell whether two parameters are tied."""
        return next(iter(self._parts.values())).data_ptr()

    @property
    def requires_grad(self) -> bool:
        """Never. Gradients pass through it, but none reaches it."""
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            warn_once(
                "frozen weight",
                "a packed or quantized weight cannot be trained, and stays frozen; "
                "attach a LoRA adapter, or convert the layer while its weight requires grad",
            )

    def requires_grad_(self, mode: bool = True) -> Self:
        """Warns if `mode` is true."""
        self.requires_grad = mode
        return self

    def contiguous(self, *_: object, **__: object) -> Self:
        """Itself."""
        return self

    def detach(self) -> "QParameter":
        """Another tensor with the same parts."""
        return self if compiling() else QParameter(self)

    @property
    def data(self) -> Any:
        """As `detach()`. Assigning to it leaves the old parts as they were, as with any tensor."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor | QTensor) -> None:
        new: Any = value
        if not isinstance(value, QTensor):
            dense = self.format in DENSE
            new = QTensor._dense(value) if dense else self._rounded(value) or self._held
            alike = (new.shape, new.format, new.device) == (self.shape, self.format, self.device)
            new = new._in_layout(self._layout) if alike else pack(new)
        other = QParameter(new, dtype=getattr(value, "dtype", self._dtype))
        vars(torch.Tensor.__base__)["data"].__set__(self, other)
        vars(self).update(vars(other))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """On another device it keeps its format. In another dtype it is a dense copy."""
        target = torch.empty(0, dtype=self._dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self._dtype or kwargs.get("copy"):
            wide = target.dtype if target.is_floating_point() else self._dtype
            return self.dequantize(wide).to(target)
        if target.device == self.device:
            return self
        return QParameter(self._held.to(target.device), dtype=self._dtype)

    def share_memory_(self) -> Self:
        """Move every part to shared memory."""
        for part in self._parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether every part is in shared memory."""
        return all(part.is_shared() for part in self._parts.values())

    def _values(self) -> torch.Tensor:
        return self._held.dequantize(self._dtype)

    def _store(self, values: torch.Tensor) -> None:
        new = values if self.format in DENSE else self._rounded(values)
        if new is not None:
            self._held.copy_(new)

    def _rounded(self, values: torch.Tensor) -> QTensor | None:
        """`values` in its format, or None if they are its own, as when DDP broadcasts it."""
        if values.shape != self.shape:
            raise InvalidRequest(f"the weight is {list(self.shape)}, not {list(values.shape)}")
        values = values.detach().to(self.device)
        dtypes = {self._dtype, values.dtype if values.is_floating_point() else self._dtype}
        if any(torch.equal(values, self._held.dequantize(t).to(values.dtype)) for t in dtypes):
            return None
        new = _round_like(self._held, values)
        warn_once(
            "rounded again",
            f"new values for a quantized weight were rounded to {self.format} again, which loses "
            "changes smaller than its step",
        )
        return new

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            return _linear(*args, **(kwargs or {}))
        return run_expanded(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "QParameter":
        return QParameter(copy.deepcopy(self._held, memo), dtype=self._dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return QParameter, (self._held, False, self._dtype)  # so this class stays in this module


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    return route(input, weight, bias)


def _round_like(old: QTensor, values: torch.Tensor) -> QTensor:
    """`values` in the format and options of `old`, which has the same parts."""
    of, options = old._operand, dict[str, Any]()
    for name, option in FORMATS[of.format].options.items():
        for value, meaning in option.values.items():
            if meaning == of.block or meaning in of.parts:
                options[name] = value
    if FORMATS[of.format].narrow_scales:
        values = values.to(of.scale_dtype)
    new = quantize(values, of.format, input_scale=old.input_scale, **options)
    if (new._operand.parts, new._operand.scale_shape) != (of.parts, of.scale_shape):
        raise InvalidRequest(f"gr.quantize cannot make {of} again, so it cannot take new values")
    return new
