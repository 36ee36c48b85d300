"""Checks what a command is asked about: a product, a device, and backends."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from gemm_router.cli.options import ACTIVATIONS, GROUPED, WEIGHT_FORMATS, Layer
from gemm_router.device import Device, runtime
from gemm_router.errors import InvalidRequest, Unsupported
from gemm_router.ops.explain import call_of
from gemm_router.quant.parts import describe_parts
from gemm_router.quant.qtensor import QTensor
from gemm_router.quant.quantize import quantize
from gemm_router.registry import Entry, list_backends, registry
from gemm_router.routing.key import Call
from gemm_router.routing.ranking.layouts import as_packed
from gemm_router.settings import backend_names, current
from gemm_router.spec.activations import GLUS
from gemm_router.spec.formats import DENSE, FORMATS
from gemm_router.tuning.family import top_rows

_LARGEST = 2**31 - 1


def read_size(name: str, text: str) -> int:
    """M, N, K or a number of experts."""
    if not (text.isascii() and text.isdigit() and len(text) < 11 and 1 <= int(text) <= _LARGEST):
        raise InvalidRequest(f"{name} is from 1 to {_LARGEST}, in digits alone; got {text!r}")
    return int(text)


def read_rows(text: str, experts: int = 1) -> Iterator[int]:
    """One M, or for `low..high` the top of each bucket between."""
    low, dots, high = text.partition("..")
    m, last = read_size("M", low), read_size("M", high if dots else low)
    if m > last:
        raise InvalidRequest(f"the range {text} is empty")
    while m <= last:
        m = min(last, top_rows(m, experts))
        yield m
        m += 1


def split_sizes(arguments: Sequence[str]) -> list[str]:
    """The sizes in arguments such as `1 64 32` and `1x64x32`."""
    return re.split(r"\s*[xX×]\s*|\s+", " ".join(arguments).strip()) if arguments else []


def require_present(device: Device) -> None:
    """Refuse a device that can be asked about, but runs nothing."""
    if not (device.present and runtime(device.type).holds_values):
        raise InvalidRequest(f"nothing runs on {device} here; only explain and compile take it")


def available_backends(
    names: list[str] | None, device: Device
) -> tuple[list[Entry], dict[str, str]]:
    """Those named, or those that the settings allow, and why any others cannot serve the device."""
    wanted = backend_names(names) if names else current().backends
    registry.require_known(wanted or ())
    statuses = [s for s in list_backends(device) if wanted is None or s.name in wanted]
    missing = {s.name: str(s.reason) for s in statuses if not s.available}
    if names and missing:
        raise Unsupported("; ".join(f"{name}: {reason}" for name, reason in missing.items()))
    return [registry.entries()[s.name] for s in statuses if s.available], missing


def one_of(what: str, value: str, known: Collection[str]) -> str:
    """The value in lower case, if it is known."""
    if value.lower() not in known:
        raise InvalidRequest(f"unknown {what} {value!r}; known: {', '.join(known)}")
    return value.lower()


@functools.lru_cache(maxsize=64)
def _blank_weight(
    shape: tuple[int, ...], dtype: torch.dtype, format: str, **options: Any
) -> torch.Tensor | QTensor:
    """Quantizing is slow even on the meta device, and many requests differ only in M."""
    values = torch.empty(shape, dtype=dtype, device="meta")
    return values if format in DENSE else quantize(values, format, **options)


@dataclass
class Request:
    """One product, checked."""

    m: int
    n: int
    k: int
    experts: int | None
    format: str
    dtype: torch.dtype
    quantize_options: dict[str, Any]
    bias: bool
    options: dict[str, Any]  # for `route`
    device: Device
    act_order: bool = False
    row_scale: bool = False

    @classmethod
    def read(
        cls, sizes: Sequence[str], layer: Layer, backends: list[str] | None, device: Device
    ) -> Self:
        """From the user's text, in any letter case."""
        if len(sizes) != 3:
            raise InvalidRequest(f"give M N K for one product, or --model NAME; got {list(sizes)}")
        m, n, k = map(read_size, "MNK", sizes)
        dtype = one_of("dtype", layer.dtype or "bf16", list(DENSE))
        format = one_of("format", layer.format or dtype, WEIGHT_FORMATS)
        if format in DENSE and layer.dtype and dtype != format:
            raise InvalidRequest(f"the dtype is {dtype}, so a dense weight cannot be {format}")
        if format in DENSE and layer.group_size is not None:
            grouped = " and ".join(GROUPED)
            raise InvalidRequest(f"a group size is for {grouped}, and the format is {format}")
        function = one_of("activation", layer.activation, ACTIVATIONS) if layer.activation else ""
        return cls(
            m,
            n,
            k,
            experts=None if layer.experts is None else read_size("experts", layer.experts),
            format=format,
            dtype=DENSE[format if format in DENSE else dtype],
            quantize_options={} if layer.group_size is None else {"group_size": layer.group_size},
            bias=layer.bias,
            options={
                "activation": GLUS[function]() if function in GLUS else function or None,
                "act_quant": layer.act_quant.lower() if layer.act_quant else None,
                "backend": backends or None,
            },
            device=device,
        )

    def weight(self, values: torch.Tensor) -> torch.Tensor | QTensor:
        """`values` in the requested format, plain."""
        values = values.to(self.dtype)
        if self.format in DENSE:
            return values
        return self._reordered(quantize(values, self.format, **self.quantize_options))

    def _reordered(self, weight: torch.Tensor | QTensor) -> torch.Tensor | QTensor:
        """With act-order, the groups are in reverse."""
        if not (self.act_order and isinstance(weight, QTensor)):
            return weight
        if weight.parts["scales"].shape[-1] == 1:
            return weight
        block, spare = weight._operand.block, FORMATS[self.format].codes.spare(self.k)
        assert block is not None
        in_order = torch.arange(self.k, dtype=torch.int32, device=weight.device) // block[1]
        parts = {**weight.parts, "g_idx": in_order.flip(0)}
        return QTensor(*describe_parts(self.format, parts, spare=spare, block=block))

    def call(self, plain: bool) -> Call:
        """The key of such a call. No memory is allocated, so any size will do."""

        def blank(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=self.dtype, device="meta")

        stack = (self.experts,) if self.experts else ()
        weight = _blank_weight(
            (*stack, self.n, self.k), self.dtype, self.format, **self.quantize_options
        )
        bias = blank(*stack, self.n) if self.bias else None
        offsets = blank(*stack).int() if stack else None
        scale = blank(self.m).float() if self.row_scale else None
        x, weight = blank(self.m, self.k), self._reordered(weight)
        call = call_of(x, weight, bias, offsets=offsets, row_scale=scale, **self.options)
        call = call.on(self.device.torch)
        return call if plain else as_packed(call, self.device)
