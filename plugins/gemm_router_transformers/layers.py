"""The layers that replace the stock ones. Their state dicts keep the stock names and shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import gemm_router as gr
from gemm_router_transformers import lora
from gemm_router_transformers.recognition import is_hooked

State = dict[str, Any]
Weight = torch.Tensor | gr.QTensor


def join(shards: Sequence[Weight]) -> Weight:
    """Weights or biases, one after another along N, in a form that `_halves` can part again."""
    if len(shards) == 1:
        return shards[0]
    dense = [shard for shard in shards if isinstance(shard, torch.Tensor)]
    if len(dense) == len(shards):
        return torch.cat(dense)
    quantized = [shard for shard in shards if isinstance(shard, gr.QTensor)]
    if dense:
        raise gr.InvalidRequest("only one of gate and up is quantized")
    if any("g_idx" in shard.parts or shard.shape[-1] % 2 for shard in quantized):
        raise gr.InvalidRequest("its columns are reordered by g_idx, or odd in number")
    return gr.QTensor.cat(quantized)


def _halves(whole: Weight) -> Sequence[Weight]:
    if isinstance(whole, torch.Tensor):
        return [half.clone() for half in whole.chunk(2)]

    def half(index: int) -> gr.QTensor:
        parts: State = {
            name: (part.chunk(2)[index] if part.dim() == 2 and len(part) > 1 else part).clone()
            for name, part in whole.parts.items()
        }
        return gr.QTensor.from_parts(whole.format, **parts)

    return [half(0), half(1)]


def _has(state: State, key: str) -> bool:
    return key in state or f"{key}.header" in state


def _take(state: State, key: str) -> Any:
    """Remove a tensor, or the entries of a `QTensor`, and return it."""
    own = state.pop(key, None)  # beside a header, it only stops other loaders
    if f"{key}.header" not in state:
        return own
    entries = {name: state.pop(name) for name in list(state) if name.startswith(f"{key}.")}
    return gr.QTensor.from_state_dict(entries, f"{key}.")


def _put(state: State, key: str, value: Weight) -> None:
    state.update(value.state_dict(f"{key}.") if isinstance(value, gr.QTensor) else {key: value})


class _StandIn(nn.Module):
    """A module that is saved as the one it replaced.

    `stored_as` gives, for each of its own keys, the stock key, or the two that it joins.
    `transposed` are those of its keys whose dense form is stored as `[..., K, N]`.
    """

    def __init__(self, stored_as: dict[str, list[str]], transposed: Sequence[str] = ()) -> None:
        super().__init__()
        self._stored_as, self._transposed = stored_as, transposed
        self.register_state_dict_post_hook(_StandIn._to_stock)  # type: ignore[no-untyped-call]

    def _turned(self, key: str, value: Weight) -> Weight:
        return value.mT if key in self._transposed and isinstance(value, torch.Tensor) else value

    def _to_stock(self, state: State, prefix: str, _: object) -> None:
        mine = {key: _take(state, prefix + key) for key in self._stored_as}
        for key, names in self._stored_as.items():
            values = _halves(mine[key]) if len(names) == 2 else [self._turned(key, mine[key])]
            for name, value in zip(names, values, strict=True):
                _put(state, prefix + name, value)

    def _load_from_state_dict(self, state: State, prefix: str, *rest: Any) -> None:
        found = {
            key: join([_take(state, prefix + name) for name in names])
            for key, names in self._stored_as.items()
            if all(_has(state, prefix + name) for name in names)
        }
        for key, value in found.items():
            _put(state, prefix + key, self._turned(key, value))
        super()._load_from_state_dict(state, prefix, *rest)


class GatedMLP(_StandIn):
    """Gate and up as one product with the GLU in its epilogue, and then down.

    The stock names all exist, so that adapters find them. Putting another module under the name of
    gate or up parts the two, and putting both back joins them again. A hook on either
    makes each run the whole product by itself.
    """

    def __init__(
        self, gate_up: lora.Projection, down: gr.Linear, inputs: Sequence[str], output: str
    ) -> None:
        super().__init__({})
        self._adopt(gate_up, down, inputs, output)

    def _adopt(self, gate_up: Any, down: gr.Linear, inputs: Sequence[str], output: str) -> None:
        self._joined = inputs[0] if len(inputs) == 1 else "gate_up_proj"
        self._pair, self._output = () if len(inputs) == 1 else tuple(inputs), output
        self._glu = gate_up.activation
        self._fuse(gate_up)
        self._modules[output] = down

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_joined" not in state:  # release 0.1.0 had two children, with names of its own
            names = ("gate_up_proj", "down_proj")
            inputs, (output,) = (
                [key.removesuffix(".weight") for key in self._stored_as[f"{name}.weight"]]
                for name in names
            )
            gate_up, down = (state["_modules"].pop(name) for name in names)
            gate_up.__class__ = lora.Projection
            self._adopt(gate_up, down, inputs, output)

    def _fuse(self, gate_up: lora.Projection) -> None:
        gate_up.activation, self._fused = self._glu, True
        self._modules[self._joined] = gate_up
        self._modules |= {name: lora.Half(gate_up, i) for i, name in enumerate(self._pair)}
        self._stored_as = {
            f"{self._joined}.{part}": [f"{name}.{part}" for name in self._pair]
            for part in ("weight", "bias")
            if self._pair and getattr(gate_up, part) is not None
        }

    def _part(self, newcomer: nn.Module) -> None:
        layers: State = self._modules
        gate_up, halves = layers[self._joined], [layers[name] for name in self._pair]
        if any(isinstance(one, lora.Half) and one not in halves for one in newcomer.modules()):
            raise gr.InvalidRequest("a fused gate or up cannot be trained whole; skip the layer")
        if lora.is_wrapper(gate_up):
            # "all-linear" names all three, and in the stock model means just gate and up.
            if gate_up.active_adapters != getattr(newcomer, "active_adapters", None):
                raise gr.InvalidRequest(
                    f"{self._joined} has an adapter, so {' and '.join(self._pair)} cannot be "
                    "parted; merge or unload it first"
                )
            gate_up = gate_up.get_base_layer()
        weights = _halves(_take(gate_up.state_dict(), "weight"))
        biases = [None] * 2 if gate_up.bias is None else _halves(gate_up.bias.detach())
        parted = [gate_up.like(*half) for half in zip(weights, biases, strict=True)]
        for half, layer in zip(halves, parted, strict=True):
            half.become(layer)
        layers[self._joined], self._fused, self._stored_as = None, False, {}

    def _join(self, pair: Sequence[Any]) -> None:
        weight = join([_take(layer.state_dict(), "weight") for layer in pair])
        bias = None if pair[0].bias is None else join([layer.bias.detach() for layer in pair])
        self._fuse(pair[0].like(weight, bias))

    def __setattr__(self, name: str, value: Any) -> None:
        layers: State = self._modules
        if not isinstance(value, nn.Module) or (name in layers and value is layers[name]):
            super().__setattr__(name, value)
        elif name in self._pair:
            if layers[self._joined] is not None:
                self._part(value)
            layers[name] = value
            pair = [layers[one] for one in self._pair]
            if all(type(layer) is lora.Projection and not is_hooked(layer) for layer in pair):
                self._join(pair)
        elif name == self._joined and lora.is_wrapper(value):
            layers[name], self._fused, self._stored_as = value, False, {}
            layers[name].get_base_layer().activation = None  # which must follow the adapter
        elif name == self._joined and type(value) is lora.Projection:
            self._fuse(value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: torch.Tensor | None = None, **named: torch.Tensor) -> Any:
        """What the stock MLP returns."""
        if x is None:  # the stock classes differ in what they call it
            (x,) = named.values()
        layers: State = self._modules  # an attribute would be found only after a failed look-up
        gate_up, pair = layers[self._joined], self._pair
        if gate_up is None or (
            pair and self._fused and (is_hooked(layers[pair[0]]) or is_hooked(layers[pair[1]]))
        ):
            hidden = self._glu.combine(layers[pair[0]](x), layers[pair[1]](x))
        else:
            hidden = gate_up(x) if self._fused else self._glu(gate_up(x))
        return layers[self._output](hidden)


class Experts(_StandIn):
    """A layer of experts, run by `gr.moe`. Its two `gr.Linear`s hold the stacked weights."""

    def __init__(
        self, first: gr.Linear, down: gr.Linear, transposed: bool, act_quant: str | None
    ) -> None:
        layers = {"gate_up_proj": first, "down_proj": down}
        stock = {"gate_up_proj": "up_proj"} if isinstance(first.activation, str) else {}  # no gate
        super().__init__(
            {
                f"{own}.{part}": [stock.get(own, own) + suffix]
                for own, layer in layers.items()
                for part, suffix in (("weight", ""), ("bias", "_bias"))
                if getattr(layer, part) is not None
            },
            [f"{own}.weight" for own in layers if transposed],
        )
        self.gate_up_proj, self.down_proj = first, down
        self.num_experts, self.act_quant = first.weight.shape[0], act_quant

    def __setattr__(self, name: str, value: Any) -> None:
        if lora.is_wrapper(value):
            lora.warn_of_experts(name)
        else:
            super().__setattr__(name, value)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Its arguments are those of transformers' experts interface."""
        first, down = self.gate_up_proj, self.down_proj
        return gr.moe(
            hidden_states,
            first.weight,
            down.weight,
            top_k_index,
            top_k_weights,
            activation=first.activation,
            gate_up_bias=first.bias,
            down_bias=down.bias,
            act_quant=self.act_quant,
        )


class Llama4Experts(Experts):
    """Llama 4 gives every expert every token, and zeroes those that did not choose it."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """Rows come expert by expert. One of zeros gives zeros, so it is not computed."""
        owners = torch.arange(self.num_experts, device=hidden_states.device)
        owners = owners.repeat_interleave(len(hidden_states) // self.num_experts)
        chosen = torch.where((hidden_states != 0).any(-1), owners, -1)[:, None]
        return super().forward(hidden_states, chosen, hidden_states.new_ones(chosen.shape))


class Conv1D(gr.Linear):
    """GPT-2's linear layer, whose dense weight is stored as `[K, N]`."""

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (key := f"{prefix}weight") in destination:
            destination[key] = destination[key].mT

    def _load_from_state_dict(self, state: State, prefix: str, *rest: Any) -> None:
        if (key := f"{prefix}weight") in state:
            state[key] = state[key].mT
        super()._load_from_state_dict(state, prefix, *rest)
