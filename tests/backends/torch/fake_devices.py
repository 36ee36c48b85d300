"""Fake tensors on a device that is not here, and a count of what a call would move there."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gemm_router as gr
from gemm_router.quant.layouts import known_layouts
from gemm_router.quant.parts import plain_parts
from gemm_router.registry import registry
from gemm_router.spec.formats import DENSE

_TYPE_NUMBERS = {"cuda": 1, "xpu": 12, "mps": 13, "meta": 14}  # c10::DeviceType
_MODE = FakeTensorMode()


@functools.cache
def _guards():
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    return (ctypes.c_void_p * 16).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")


@contextlib.contextmanager
def faking(device):
    """Indexing a tensor makes its device current, so a build that lacks it borrows meta's guard."""
    guards, place = _guards(), _TYPE_NUMBERS[device.type]
    before = guards[place]
    guards[place] = before or guards[_TYPE_NUMBERS["meta"]]
    try:
        with _MODE, mock.patch.object(gr, "probe", lambda _: device), torch.no_grad():
            yield
    finally:
        guards[place] = before


def _form(value):
    if isinstance(value, gr.QTensor):
        return value._operand, _form(value.parts)
    if isinstance(value, Mapping):
        return tuple((name, _form(part)) for name, part in value.items())
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
    return value


def cached(function):
    """For a pure function. Fakes hold no values, so calls whose forms are equal are one call."""
    results = {}

    def call(*arguments):
        if (key := tuple(map(_form, arguments))) not in results:
            results[key] = function(*arguments)
        return results[key]

    return call


@functools.cache
def _operand(of, device):
    def empty(shape, dtype):
        return torch.empty(shape, dtype=dtype, device=device.torch)

    if of.strides:
        return empty(of.shape, DENSE[of.format])
    forms = plain_parts(of)
    plain = gr.QTensor(of._replace(layout="plain"), {n: empty(*forms[n]) for n in of.parts})
    layouts = known_layouts | {layout.name: layout for layout in registry.layouts()}
    return plain._in_layout(layouts[of.layout])


def fake_operands(p):
    """`x`, the weight and the extras, or None if the layout declines the weight."""
    device = p.device.torch

    def optional(shape, dtype):
        return torch.empty(shape, dtype=dtype, device=device) if dtype else None

    try:
        x, weight = _operand(p.x, p.device), _operand(p.weight, p.device)
    except gr.Unsupported:
        return None
    alphas = optional(p.groups if p.alpha == "per_group" else 1, torch.float32)
    extras = gr.Extras(
        optional((p.groups, p.n) if p.bias_per_group else p.n, p.bias_dtype),
        {"one": 1.0, "float": 0.5}.get(p.alpha, alphas),
        optional(p.groups, p.form == "grouped" and torch.int32),
        optional(p.x.shape[:-1], p.row_scale and torch.float32),
        optional(p.out_shape, p.residual_dtype),
        optional(p.out_shape, p.saved_dtype),
    )
    return x, weight, extras


def _size(t):
    """An expanded dimension is read once."""
    return t.itemsize * math.prod(
        size for size, step in zip(t.shape, t.stride(), strict=True) if step
    )


class Traffic(TorchDispatchMode):
    """Each op that computes is one launch, which reads its inputs and writes its outputs once."""

    def __init__(self):
        super().__init__()
        self.launches, self.bytes = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        written = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if written and not (op.is_view or "empty" in name or name == "_unsafe_view"):
            read = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            if name == "copy_" or kwargs.get("beta") == 0:
                read = read[1:]
            elif name == "index_select":
                read = [written[0], read[1]]
            self.launches.append(name)
            self.bytes += sum(map(_size, read + written))
        return result
