"""The layers that replace the stock ones. Their state dicts keep the stock names and shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import gemm_router as gr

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
    """Gate and up as one product with the GLU in its epilogue, and then down."""

    def __init__(
        self, gate_up: gr.Linear, down: gr.Linear, inputs: Sequence[str], output: str
    ) -> None:
        layers = {"gate_up_proj": (gate_up, inputs), "down_proj": (down, [output])}
        super().__init__(
            {
                f"{own}.{part}": [f"{name}.{part}" for name in names]
                for own, (layer, names) in layers.items()
                for part in ("weight", "bias")
                if getattr(layer, part) is not None
            }
        )
        self.gate_up_proj, self.down_proj = gate_up, down

    def forward(self, x: torch.Tensor | None = None, **named: torch.Tensor) -> Any:
        """What the stock MLP returns."""
        if x is None:  # the stock classes differ in what they call it
            (x,) = named.values()
        layers: State = self._modules  # an attribute would be found only after a failed look-up
        return layers["down_proj"](layers["gate_up_proj"](x))


class Experts(_StandIn):
    """A layer of experts, run by `gr.moe`. Its two `gr.Linear`s hold the stacked weights."""

    def __init__(
        self, first: gr.Linear, down: gr.Linear, transposed: bool, act_quant: str | None
    ) -> None:
        layers = {"gate_up_proj": first, "down_proj": down}
        super().__init__(
            {
                f"{own}.{part}": [own + suffix]
                for own, layer in layers.items()
                for part, suffix in (("weight", ""), ("bias", "_bias"))
                if getattr(layer, part) is not None
            },
            [f"{own}.weight" for own in layers if transposed],
        )
        self.gate_up_proj, self.down_proj = first, down
        self.num_experts, self.act_quant = first.weight.shape[0], act_quant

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
