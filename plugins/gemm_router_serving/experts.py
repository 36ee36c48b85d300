"""Creates, packs and runs a layer's experts. Each plugin adds its engine's base class."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

import gemm_router as gr
from gemm_router_serving.checkpoint import GPT_OSS
from gemm_router_serving.entries import Share
from gemm_router_serving.packed import Activation, PackedExperts, Weight
from gemm_router_serving.parameters import is_swapped, refuse_to_load, swap_in, swap_out
from gemm_router_serving.source import Source
from gemm_router_serving.stacks import Stack
from gemm_router_serving.warming import form_of, sizes, warm

# Both engines call the gate w1, the up w3 and the down w2, and hold the first two as w13.
_STACKS = ("w13", "w2")
_PROJECTION = {"w1": 0, "w3": 1, "w2": 0}


class Shape(NamedTuple):
    """A layer of experts as one rank has it. `inner` is the whole intermediate size."""

    experts: int
    hidden: int
    inner: int
    top_k: int
    dtype: torch.dtype
    activation: Activation
    rank: int
    ranks: int  # that share each expert
    bias: str | None  # the engine's name for it, after `w13_` and `w2_`
    weighs_input: bool


def inner_size(source: Source, inner: int, ranks: int) -> int:
    """One rank's intermediate size. gpt-oss's loaders give each rank whole blocks of 32."""
    return -(-inner // (32 * ranks)) * 32 if source.checkpoint.method == "mxfp4" else inner // ranks


class Experts:
    """The parameters have the engines' names: `w13_` or `w2_`, and an entry's name on disk.

    `local` gives the places on this rank of an expert of the checkpoint.
    """

    packed: PackedExperts | None = None

    def __init__(
        self,
        source: Source,
        shape: Shape,
        local: Callable[[torch.Tensor, int], Iterable[int]],
    ) -> None:
        self._source, self._shape, self._local = source, shape, local
        self._stacks: dict[str, Stack] = {}
        inner, hidden = inner_size(source, shape.inner, shape.ranks), shape.hidden
        rows = (inner,) * (1 if isinstance(shape.activation, str) else 2)
        self._shares = {
            "w13": Share(rows, hidden, shape.ranks > 1, hidden),
            "w2": Share((hidden,), inner, False, inner * shape.ranks),
        }
        if source.scheme:
            g_idx = source.checkpoint.experts_g_idx(source.name)
            with source.refusing():
                for stack, (n, k) in zip(
                    _STACKS, ((shape.inner, hidden), (hidden, shape.inner)), strict=True
                ):
                    share, whole = self._shares[stack], Share((n,), k, False, k)
                    self._stacks[stack] = Stack(
                        source.scheme, shape.experts, share, whole, shape.dtype, g_idx, shape.bias
                    )
        self._entries = {
            stack: list(self._stacks[stack].weight_entries) if self._stacks else ["weight"]
            for stack in _STACKS
        }
        self._codes = [f"{stack}_{self._entries[stack][0]}" for stack in _STACKS]
        self._biases = [shape.bias and f"{stack}_{shape.bias}" for stack in _STACKS]

    def _empty(self, stack: str, name: str) -> torch.Tensor:
        if self._stacks:
            return self._stacks[stack].empty(name)
        shape, share = self._shape, self._shares[stack]
        if name == shape.bias:
            return torch.zeros(shape.experts, share.n, dtype=shape.dtype)
        weight = torch.empty(shape.experts, share.n, share.k, dtype=shape.dtype)
        weight[:, :: share.rows[0], 0] = torch.nan  # which shows a projection that never arrives
        return weight

    def add_parameters(self, layer: nn.Module, dense_loader: Callable[..., Any]) -> None:
        """Those that the layer lacks. `dense_loader` is the engine's, which some models replace."""
        loader = self._load if self._stacks else dense_loader
        for stack in _STACKS:
            for name in filter(None, [*self._entries[stack], self._shape.bias]):
                if not hasattr(layer, f"{stack}_{name}"):
                    parameter: Any = nn.Parameter(self._empty(stack, name), requires_grad=False)
                    parameter.weight_loader, parameter.expert_entry = loader, (stack, name)
                    layer.register_parameter(f"{stack}_{name}", parameter)

    def _load(
        self,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        """It has the signature of the engines' loaders. Returns whether this rank took any."""
        if is_swapped(param):
            # A reload packs a layer once this rank's experts are in. Other ranks' may follow.
            if expert_id is None or list(self._local(param, expert_id)):
                refuse_to_load()
            return False
        stack, name = param.expert_entry
        with self._source.refusing():
            if expert_id is None and shard_id is None and self._source.scheme == GPT_OSS:
                self._stacks[stack].load_all(name, param.data, loaded_weight)
                return True
            if expert_id is None or shard_id not in _PROJECTION:
                raise gr.Unsupported("its model does not load quantized experts one at a time")
            experts = list(self._local(param, expert_id))
            for expert in experts:
                place = expert, _PROJECTION[shard_id], self._shape.rank
                self._stacks[stack].load(name, param.data, loaded_weight, place)
        return bool(experts)

    _load.supports_moe_loading = True  # type: ignore[attr-defined]  # vLLM's models look for it

    def _read(self, layer: nn.Module, stack: str) -> Weight:
        source = self._source
        loaded = {name: getattr(layer, f"{stack}_{name}").data for name in self._entries[stack]}
        if self._stacks:
            return self._stacks[stack].read(loaded, source.engine.dummy)
        weight: torch.Tensor = loaded["weight"]
        absent = weight[:, :: self._shares[stack].rows[0], 0].isnan().nonzero()[:, 0].tolist()
        if absent:
            raise gr.Unsupported(f"a weight is missing from expert {absent[0]} of this rank")
        return source.quantizer(weight) if source.quantizer else weight

    def pack(self, layer: nn.Module) -> None:
        """Hold the packed experts in place of what was loaded."""
        if is_swapped(getattr(layer, self._codes[0])):
            return
        source, shape = self._source, self._shape
        with source.refusing():
            gate_up, down = (self._read(layer, stack) for stack in _STACKS)
            if is_first := self.packed is None:
                source.engine.start(down.device)
                self.packed = PackedExperts(
                    gate_up, down, shape.activation, source.act_quant, shape.dtype
                )
            else:
                self.packed.reload(gate_up, down)
        held = dict(zip(self._codes, (self.packed.gate_up, self.packed.down), strict=True))
        loaded = [f"{stack}_{name}" for stack in _STACKS for name in self._entries[stack]]
        swap_in(layer, loaded, held, self._load)
        if is_first:
            self._announce(layer, self.packed)

    def unpack(self, layer: nn.Module, dense_loader: Callable[..., Any]) -> None:
        """Give the layer parameters to reload into. An update may leave dense experts out."""
        if self.packed is None or not is_swapped(getattr(layer, self._codes[0])):
            return
        swap_out(layer)
        with torch.device(self.packed.down.device):
            self.add_parameters(layer, dense_loader)
        if self._source.is_dense:
            for name, old in zip(self._codes, (self.packed.gate_up, self.packed.down), strict=True):
                getattr(layer, name).data.copy_(old.dequantize(self._shape.dtype))

    def _announce(self, layer: nn.Module, packed: PackedExperts) -> None:
        engine, shape, device = self._source.engine, self._shape, packed.down.device
        engine.routes(self._source.name, packed.gate_up)

        def run(count: int) -> None:
            x = torch.zeros(count, shape.hidden, dtype=shape.dtype, device=device)
            slots = torch.arange(count * shape.top_k, dtype=torch.int32, device=device)
            ids = slots.view(count, -1) % shape.experts
            self(layer, x, ids, torch.ones(ids.shape, dtype=torch.float32, device=device))

        form = form_of(packed.gate_up), form_of(packed.down), packed.act_quant, shape
        warm(engine, form, sizes(engine.tokens, shape.top_k), run)

    def __call__(
        self, layer: nn.Module, x: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor
    ) -> torch.Tensor:
        """This rank's term of the layer's output. `ids` are local, or -1 to be skipped."""
        assert self.packed is not None
        if self._shape.weighs_input:
            x, scores = x * scores.to(x.dtype), torch.ones_like(scores)
        first, second = (getattr(layer, name) if name else None for name in self._biases)
        # The ranks' terms are summed, so only one may add the last bias.
        return self.packed(x, ids, scores, first, None if self._shape.rank else second)
