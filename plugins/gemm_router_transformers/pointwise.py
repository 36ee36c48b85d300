"""Moves the activation of an MLP with no gate into its first layer's epilogue.

The module keeps its children and becomes a subclass of what it was. So an adapter or a hook on
either of the two only makes it run as it did.
"""

import functools
from typing import Any

import torch
from torch import nn

import gemm_router as gr
from gemm_router_transformers import recognition


class _Fused(nn.Module):
    _stock: type[nn.Module]
    _activated: recognition.Activated

    def forward(self, *args: Any, **named: Any) -> Any:
        """What the stock module returns."""
        layers: dict[str, Any] = self._modules
        parts = self._activated
        first, act = layers[parts.first], layers[parts.act]
        as_found = type(first) is gr.Linear and first.activation is None and type(act) is parts.kind
        if not as_found or recognition.is_hooked(first) or recognition.is_hooked(act):
            return super().forward(*args, **named)
        (x,) = (*args, *named.values())
        options = first._options
        hidden: torch.Tensor = gr.route(
            x,
            first.weight,
            first.bias,
            activation=parts.activation,
            act_quant=options.act_quant,
            out_dtype=options.out_dtype,
            backend=options.backend,
        )
        return hidden if parts.last is None else layers[parts.last](hidden)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._stock,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _class_for(stock: type[nn.Module]) -> type[_Fused]:
    return type(stock.__name__, (_Fused, stock), {"_stock": stock, "__module__": __name__})


def _blank(stock: Any) -> _Fused:
    return object.__new__(_class_for(stock))


def activation_after(model: nn.Module, name: str) -> str | None:
    """The one that a linear layer will be run with."""
    above, _, own = name.rpartition(".")
    parts = recognition.activated(model.get_submodule(above))
    return parts.activation if parts and parts.first == own else None


def fuse_activations(model: nn.Module) -> None:
    """Do it for each module whose first layer is routed."""
    for module in model.modules():
        parts = recognition.activated(module)
        if parts and type(module._modules[parts.first]) is gr.Linear:
            stock: type = type(module)
            module.__class__, vars(module)["_activated"] = _class_for(stock), parts
