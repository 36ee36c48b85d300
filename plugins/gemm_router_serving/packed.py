"""Packed weights that never move, behind ops that show a compiled graph nothing of them.

vLLM drops a graph's guards, and reuses the graph in later processes under a key that knows nothing
of backends or of weights' values. A layout and a list of parts depend on both, so a graph holds
neither. It gets a token: a tensor whose address leads to the weights.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

import gemm_router as gr

Weight = Tensor | gr.QTensor
Activation = str | gr.SwiGLU | gr.GeGLU | gr.ClampedSwiGLU | gr.SituGLU

_by_token: "weakref.WeakValueDictionary[tuple[torch.device, int], Any]" = (
    weakref.WeakValueDictionary()
)


def _token_for(holder: object, device: torch.device) -> Tensor:
    token = torch.zeros(1, device=device)
    _by_token[token.device, token.data_ptr()] = holder
    return token


def _holder_of(token: Tensor) -> Any:
    if (holder := _by_token.get((token.device, token.data_ptr()))) is None:
        raise gr.InvalidRequest(
            "no packed weight has this token: the layer or the graph's inputs were copied"
        )
    return holder


def _overwrite(old: gr.QTensor, new: Weight) -> None:
    try:
        old.copy_(new)
    except gr.InvalidRequest as error:
        raise gr.InvalidRequest(
            f"the new weight does not fit the old one's memory ({error}); restart the engine"
        ) from error


class Packed:
    """One linear layer's weight on one rank. `dtype` is that of its inputs."""

    def __init__(
        self, weight: Weight, act_quant: str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.weight, self.act_quant = gr.pack(weight, act_quant=act_quant, x_dtype=dtype), act_quant
        self.columns = self.weight.shape[0]
        self.token = _token_for(self, weight.device)

    def reload(self, weight: Weight) -> None:
        """Take new values at the old addresses, which captured graphs hold."""
        _overwrite(self.weight, weight)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            y: Tensor = torch.ops.gemm_router_serving.linear(x, self.token, bias, self.columns)
            return y
        return gr.route(x, self.weight, bias, act_quant=self.act_quant)


class PackedExperts:
    """One layer's experts on one rank."""

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        act_quant: str | None,
        dtype: torch.dtype,
    ) -> None:
        self.gate_up = gr.pack(gate_up, activation=activation, act_quant=act_quant, x_dtype=dtype)
        self.down = gr.pack(down, act_quant=act_quant, x_dtype=dtype)
        self.activation, self.act_quant = activation, act_quant
        self.token = _token_for(self, down.device)

    def reload(self, gate_up: Weight, down: Weight) -> None:
        """Take new values at the old addresses, which captured graphs hold."""
        _overwrite(self.gate_up, gate_up)
        _overwrite(self.down, down)

    def __call__(
        self, x: Tensor, ids: Tensor, scores: Tensor, first: Tensor | None, second: Tensor | None
    ) -> Tensor:
        """`first` and `second` are the two products' biases."""
        if torch.compiler.is_compiling():
            ops = torch.ops.gemm_router_serving
            y: Tensor = ops.experts(x, self.token, ids, scores, first, second)
            return y
        return self.run(x, ids, scores, first, second)

    def run(
        self, x: Tensor, ids: Tensor, scores: Tensor, first: Tensor | None, second: Tensor | None
    ) -> Tensor:
        """The same, with no op around it."""
        return gr.moe(
            x,
            self.gate_up,
            self.down,
            ids,
            scores,
            activation=self.activation,
            gate_up_bias=first,
            down_bias=second,
            act_quant=self.act_quant,
        )


def _linear(x: Tensor, token: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    packed = _holder_of(token)
    return gr.route(x, packed.weight, bias, act_quant=packed.act_quant)


def _fake_linear(x: Tensor, token: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


def _experts(x: Tensor, token: Tensor, *rest: Any) -> Any:
    return _holder_of(token).run(x, *rest)


def _fake_experts(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


# Not `custom_op`, whose wrappers would cost more than a small product does.
_library = torch.library.Library("gemm_router_serving", "DEF")
_library.define("linear(Tensor x, Tensor token, Tensor? bias, int columns) -> Tensor")
_library.define(
    "experts(Tensor x, Tensor token, Tensor ids, Tensor scores, Tensor? first, Tensor? second)"
    " -> Tensor"
)
for _name, _run, _fake in (("linear", _linear, _fake_linear), ("experts", _experts, _fake_experts)):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_router_serving::{_name}", _fake, lib=_library)
