"""The cache key, which is the planner's only input.

It is made of plain tuples, which are cheap to build and to hash. A miss gives the fields names.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import torch

from gemm_router.device import runtime
from gemm_router.quant.qtensor import QTensor
from gemm_router.registry import registry
from gemm_router.settings import Settings, current, readings_of
from gemm_router.spec.activations import Activation
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, PLAIN, Operand
from gemm_router.spec.problem import MAX_ALIGNMENT, dense_strides
from gemm_router.torch_internals import fp32_precision, is_deterministic

Key: TypeAlias = tuple[Any, ...]
Readings: TypeAlias = tuple[tuple[Callable[[], object], object], ...]
NO_EXTRAS = Extras()

_float32, _CPU_PRECISION = torch.float32, runtime("cpu").precision_setting


class Options(NamedTuple):
    """The static options. Every argument of `route` is here, or is a tensor, or is `alpha`.

    Pickled layers name this class, so it stays in this module.
    """

    activation: Activation = None
    act_quant: str | None = None
    out_dtype: torch.dtype | None = None
    backend: frozenset[str] | None = None


class TensorInfo(NamedTuple):
    """A tensor without its values or its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int  # 0 where its storage has been freed
    negated: bool  # torch's lazy sign bit, which a raw pointer would miss


class QTensorInfo(NamedTuple):
    """A `QTensor` likewise."""

    operand: Operand
    parts: tuple[TensorInfo, ...]


def is_freed(t: torch.Tensor) -> bool:
    """Whether its storage was resized to nothing, as offloading does. Its address is then null."""
    null = t.data_ptr() == t.storage_offset() * t.itemsize
    return null and t.numel() > 0 and not t.untyped_storage().nbytes()


def describe(t: Any) -> Key:
    """A tensor as `TensorInfo` has it, or a `QTensor` as `QTensorInfo` has it."""
    if type(t) is QTensor:
        return t._operand, tuple([describe(part) for part in t._parts.values()])
    address = 0 if is_freed(t) else t.data_ptr() | MAX_ALIGNMENT
    return t.shape, t.stride(), t.dtype, t.device, address & -address, t.is_neg()


def describe_abstract(t: Any) -> Key:
    """`describe` for a tensor that may have no memory, such as a tracer's."""
    if type(t) is QTensor:
        return t._operand, tuple([describe_abstract(part) for part in t._parts.values()])
    return t.shape, t.stride(), t.dtype, t.device, MAX_ALIGNMENT, False


def _precision_owner(x: torch.Tensor) -> str | None:
    return _CPU_PRECISION if x.is_cpu else runtime(x.device.type).precision_setting


def ambient(x: torch.Tensor) -> Key:
    """The state outside the call that a plan depends on."""
    owner = _precision_owner(x) if x.dtype is _float32 else None
    return (
        current(),
        owner and fp32_precision(owner, "matmul"),
        is_deterministic(),
        registry.generation,
        torch.get_num_threads() if x.is_cpu else None,  # tuned results are for one count
    )


def readings(x: torch.Tensor, state: Key) -> Readings:
    """`ambient`'s fields, each with the call that reads it again for tensors like `x`."""
    precision = functools.partial(fp32_precision, _precision_owner(x) or "", "matmul")
    generation = functools.partial(getattr, registry, "generation")
    reads: list[Callable[[], object]] = [precision, is_deterministic, generation]
    reads.append(torch.get_num_threads)
    rest = [pair for pair in zip(reads, state[1:], strict=True) if pair[1] is not None]
    return *readings_of(state[0]), *rest


def make_key(
    x: Any, weight: Any, extras: Extras, options: Options, out: Any, look: Any = describe
) -> Key:
    """All that a plan may depend on. Values, a float `alpha` among them, are read at run time."""
    rest = None
    if extras is not NO_EXTRAS:
        values = extras._asdict().values()
        rest = tuple([v if v is None else v != 1 if type(v) is float else look(v) for v in values])
    first = next(iter(x._parts.values())) if type(x) is QTensor else x
    return look(x), look(weight), rest, None if out is None else look(out), options, ambient(first)


def _named(seen: Any) -> Any:
    if not isinstance(seen, tuple):
        return seen
    if len(seen) == len(QTensorInfo._fields):
        return QTensorInfo(seen[0], tuple(map(_named, seen[1])))
    return TensorInfo(tuple(seen[0]), *seen[1:])


class Call(NamedTuple):
    """A key, with names. A float `alpha` is reduced to whether it scales at all."""

    x: TensorInfo | QTensorInfo
    weight: TensorInfo | QTensorInfo
    bias: TensorInfo | None
    alpha: TensorInfo | bool
    offsets: TensorInfo | None
    row_scale: TensorInfo | None
    residual: TensorInfo | None
    saved: TensorInfo | None
    out: TensorInfo | None
    options: Options
    settings: Settings
    precision: str | None
    deterministic: bool
    generation: int
    threads: int | None

    @classmethod
    def of(cls, key: Key) -> Self:
        """Read a key."""
        x, weight, rest, out, options, state = key
        tensors = (x, weight, *(rest or NO_EXTRAS._replace(alpha=False)._asdict().values()), out)
        return cls._make([*map(_named, tensors), options, *state])

    @property
    def device(self) -> torch.device:
        """Where `x` is."""
        return self.x.parts[0].device if isinstance(self.x, QTensorInfo) else self.x.device

    @property
    def in_force(self) -> Settings:
        """The settings, in which the call's own list of backends replaces the usual one."""
        names = self.options.backend
        return self.settings._replace(backends=names) if names else self.settings

    def on(self, device: torch.device) -> Self:
        """The same call with every tensor on `device`."""

        def moved(value: Any) -> Any:
            if isinstance(value, QTensorInfo):
                return value._replace(parts=tuple(map(moved, value.parts)))
            return value._replace(device=device) if isinstance(value, TensorInfo) else value

        return type(self)(*map(moved, self))

    def in_layout(self, name: str) -> Self:
        """The same call, supposing that its `QTensor` weight were in another layout."""
        assert isinstance(self.weight, QTensorInfo)
        of, parts = self.weight
        if name == PLAIN and not of.quantized:  # its one part is then the tensor that kernels get
            shape, dtype = of.shape, DENSE[of.format]
            parts = (parts[0]._replace(shape=shape, strides=dense_strides(shape), dtype=dtype),)
        return self._replace(weight=QTensorInfo(of._replace(layout=name), parts))

    def tensors(self) -> list[tuple[str, TensorInfo]]:
        """Every tensor of the call, under its argument's name."""
        return [
            (name, info)
            for name, value in zip(self._fields, self, strict=True)
            for info in (value.parts if isinstance(value, QTensorInfo) else [value])
            if isinstance(info, TensorInfo)
        ]
