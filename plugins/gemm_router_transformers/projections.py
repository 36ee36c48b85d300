"""Runs an attention module's q, k and v projections as one product, in the compiled step.

They stay three layers, whose weights are views of one `QTensor`. So nothing else can tell: not a
state dict, a hook, a LoRA adapter or an update in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import gemm_router as gr
from gemm_router_transformers.config import DENSE_FORMATS

_NAMES = ("q_proj", "k_proj", "v_proj")


class Step:
    """What a model's projections share while one decoding step is traced."""

    def __init__(self) -> None:
        self.running = False
        self.last: tuple[Joint, torch.Tensor, Sequence[torch.Tensor]] | None = None


def _slices(whole: gr.QTensor, shards: Sequence[gr.QTensor]) -> list[dict[str, torch.Tensor]]:
    pieces = {
        name: part.split([len(shard.parts[name]) for shard in shards])
        for name, part in whole.parts.items()
    }
    return [{name: pieces[name][index] for name in pieces} for index in range(len(shards))]


def _are_views(whole: gr.QTensor, shards: Sequence[gr.QTensor]) -> bool:
    if whole.shape[0] != sum(shard.shape[0] for shard in shards):
        return False
    for name, part in whole.parts.items():
        address = part.data_ptr()
        for shard in shards:
            if name not in shard.parts or shard.parts[name].data_ptr() != address:
                return False
            address += shard.parts[name].nbytes
    return True


def _can_join(weights: Sequence[Any]) -> bool:
    """Whether putting each part's panels one after another gives the joined weight's."""
    if not all(isinstance(weight, gr.QTensor) for weight in weights):
        return False
    height = weights[0].layout.panel_rows
    forms = {
        (w.format, w.layout, w.device, w.shape[1], *((n, p.dtype) for n, p in w.parts.items()))
        for w in weights
    }
    in_panels = height and all(
        part.dim() > 1 and len(part) * height == weight.shape[0]
        for weight in weights
        for part in weight.parts.values()
    )
    return len(forms) == 1 and bool(in_panels)


class Joint:
    """Three projections, and the weight that holds them all, as of the last `refresh`."""

    def __init__(self, layers: Sequence[gr.Linear], act_quant: str | None, step: Step) -> None:
        self.layers, self.act_quant, self.step = tuple(layers), act_quant, step
        self.weight: gr.QTensor | None = None
        self._bias: torch.Tensor | None = None
        self._sizes: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"weight": None}  # a copy's layers have their own memory

    def refresh(self) -> None:
        """Join the layers' weights, unless they are still the views that were made of them."""
        weights = [layer.weight for layer in self.layers]
        biases = [layer.bias.detach() for layer in self.layers if layer.bias is not None]
        alike = len(biases) in (0, 3) and all(layer.activation is None for layer in self.layers)
        if not (alike and _can_join(weights)):
            self.weight = None
            return
        self._sizes = [weight.shape[0] for weight in weights]
        with torch.inference_mode(False):
            self._bias = torch.cat(biases) if biases else None
            if self.weight is None or not _are_views(self.weight, weights):
                self.weight = self._join(weights)

    def _join(self, weights: Sequence[Any]) -> gr.QTensor | None:
        first = weights[0]
        if any(part.is_shared() for weight in weights for part in weight.parts.values()):
            return None  # other processes would no longer see them
        hints: dict[str, Any] = {"act_quant": self._act_quant_for(first), "x_dtype": first.dtype}
        whole = gr.pack(gr.QTensor.cat(weights), **hints)
        if whole.layout != first.layout or whole.parts.keys() != first.parts.keys():
            return None
        for weight, parts in zip(weights, _slices(whole, weights), strict=True):
            weight.data = weight.with_parts(parts)
        return whole

    def _act_quant_for(self, weight: gr.QTensor) -> str | None:
        return None if weight.format in DENSE_FORMATS else self.act_quant

    def outputs(self, x: torch.Tensor, weight: gr.QTensor) -> Sequence[torch.Tensor]:
        """All three layers' results. Whichever is called first computes them."""
        last = self.step.last
        if last is not None and last[0] is self and last[1] is x:
            return last[2]
        y = gr.route(x, weight, self._bias, act_quant=self._act_quant_for(weight))
        results = [part.contiguous() for part in y.split(self._sizes, -1)]
        self.step.last = (self, x, results)
        return results


class JointLayer(gr.Linear):
    """One of a `Joint`'s layers."""

    _joint: Joint
    _place: int

    def forward(self, x: Any, **extras: Any) -> torch.Tensor:  # type: ignore[override]
        """As a `gr.Linear`'s."""
        if torch.compiler.is_compiling() and not extras:
            joint = self._joint
            if joint.step.running and joint.weight is not None:
                return joint.outputs(x, joint.weight)[self._place]
        return super().forward(x, **extras)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        whole, weights = self._joint.weight, [layer.weight for layer in self._joint.layers]
        if whole is not None and not (_can_join(weights) and _are_views(whole, weights)):
            self._joint.weight = None  # or it would keep the memory that the weights have left
        return self


def find_joints(model: nn.Module, step: Step) -> list[Joint]:
    """Make a `Joint` of the projections in each causal attention module."""
    joints = []
    for module in model.modules():
        layers: list[Any] = [module._modules.get(name) for name in _NAMES]
        if getattr(module, "is_causal", False) and all(type(one) is gr.Linear for one in layers):
            act_quant, *others = {layer._options.act_quant for layer in layers}
            if others or any(layer._forward_pre_hooks for layer in layers):
                continue  # a checkpoint gives each its own input
            joints.append(Joint(layers, act_quant, step))
            for place, layer in enumerate(layers):
                layer.__class__, layer._joint, layer._place = JointLayer, joints[-1], place
    return joints
