"""Spreads a model over the devices of a `device_map`, so that each layer runs where it is packed.

accelerate would keep the CPU's share off the device, and copy it there for each call. A packed
weight belongs to one device, so here the activations move, and the CPU computes its own share.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import gemm_router as gr

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_STAND_IN = "router_bytes"


def offloads(device_map: Any) -> bool:
    """Whether it leaves any weight on disk."""
    return isinstance(device_map, dict) and "disk" in device_map.values()


def add_stand_ins(model: Any, sizes: Mapping[str, int]) -> None:
    """Show a strategy the bytes of the weights that are hidden from the loader."""
    for target, size in sizes.items():
        owner, _, name = target.rpartition(".")
        empty = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)
        model.get_submodule(owner)._parameters[f"{_STAND_IN}_{name}"] = empty


def remove_stand_ins(model: Any) -> None:
    """Undo `add_stand_ins`."""
    for module in model.modules():
        for name in [name for name in module._parameters if name.startswith(_STAND_IN)]:
            del module._parameters[name]


def device_of(model: Any, key: str) -> torch.device:
    """Where a parameter belongs."""
    places = getattr(model, "hf_device_map", None)
    if not places:
        return torch.device(model.device)
    name = key
    while name and name not in places:
        name = name.rpartition(".")[0]
    if name not in places:
        raise gr.InvalidRequest(f"device_map gives {key} no device")
    return torch.device(places[name])


def move_loaded(model: Any, device_map: Mapping[str, Any]) -> None:
    """Put what transformers has loaded in its place. Tied weights stay together."""
    model.hf_device_map, moved = dict(device_map), dict[torch.Tensor, torch.Tensor]()
    for prefix, module in model.named_modules():
        for name, t in list(module.named_parameters(prefix, recurse=False)):
            if t not in moved:
                moved[t] = nn.Parameter(t.detach().to(device_of(model, name)), t.requires_grad)
            module._parameters[name.rpartition(".")[2]] = moved[t]
        for name, t in list(module.named_buffers(prefix, recurse=False)):
            try:
                device = device_of(model, name)
            except gr.InvalidRequest:  # maps seldom name a module that has only buffers
                device = torch.device(next(iter(device_map.values())))
            module._buffers[name.rpartition(".")[2]] = t.to(device)


def _tensors(module: nn.Module, recurse: bool = True) -> "itertools.chain[torch.Tensor]":
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def _fetch_inputs(skipped: Any, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    from accelerate.utils import send_to_device

    device = next(_tensors(module)).device  # which follows a later `.to()`
    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=skipped)


def send_inputs(module: nn.Module, skipped: Any) -> None:
    """Have each of the largest modules that are on one device fetch its inputs, but `skipped`."""
    count = len({t.device for t in _tensors(module)})
    if count == 1 or any(True for _ in _tensors(module, recurse=False)):
        hook = functools.partial(_fetch_inputs, skipped)
        module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    for child in module.children() if count > 1 or isinstance(module, nn.ModuleList) else ():
        send_inputs(child, skipped)
