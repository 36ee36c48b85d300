"""Walks a model, and builds a routed replacement for each layer that it recognises."""

import fnmatch
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, pytorch_utils

import gemm_router as gr
from gemm_router import kit
from gemm_router_transformers import devices, embedding, layers, lora, pointwise, recognition
from gemm_router_transformers.attention import route_attention
from gemm_router_transformers.config import DENSE_FORMATS, GemmRouterConfig
from gemm_router_transformers.decoding import Decoder, require_compilable
from gemm_router_transformers.report import Report
from gemm_router_transformers.stored import AS_STORED, StoredWeights
from gemm_router_transformers.streaming import DenseWeights
from gemm_router_transformers.ties import tied_groups
from gemm_router_transformers.usage import uses

_KEPT = ("weight", "bias", "in_features", "out_features", "num_experts", "training")


def _recorders(model: Any) -> Iterator[tuple[type, str]]:
    """Each class whose outputs transformers collects, with the name that it must be under."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            for specs in module.can_record_outputs.values():
                for spec in specs if isinstance(specs, list) else [specs]:
                    if isinstance(kind := getattr(spec, "target_class", spec), type):
                        yield kind, (getattr(spec, "layer_name", None) or "").strip(".")


def _head(model: Any) -> str:
    layer = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is layer and isinstance(layer, nn.Linear):
            return str(name)
    raise gr.InvalidRequest(f"head has no use: {type(model).__name__} has no linear output layer")


class Conversion:
    """One pass over a model. Nothing changes until the caller installs what `swaps` gives."""

    def __init__(
        self,
        model: Any,
        config: GemmRouterConfig,
        checkpoint: StoredWeights | None = None,
        unread: DenseWeights | None = None,
    ) -> None:
        if config.compile:
            require_compilable(model)
        self.report = Report()
        self._model, self._config = model, config
        self._checkpoint, self._unread = checkpoint, unread
        self._skip, self._act_quant = config.skip, config.act_quant
        self._quantize, self._recorders = config.quantizer(), set(_recorders(model))
        shared = checkpoint.shared if checkpoint else {}
        self._stored = {*checkpoint.weights, *shared} if checkpoint else set()
        self._tied = tied_groups(model, self._stored, shared)
        self._head = None if config.head is None else f"{_head(model)}.weight"
        self.act_quants: dict[str, str] = {}  # of the weights that have one, with `AS_STORED`
        self._ahead: dict[str, nn.Module] = {}  # built with a layer that they are tied to

    def swaps(self, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
        """Each replacement with its name. No reference to a replaced module is kept."""
        children = list(self._model.get_submodule(prefix)._modules)
        if not prefix:  # a head is the largest weight, so it is packed while little else is held
            children.sort(key=lambda child: f"{child}.weight" not in self._stored)
        for child in children:
            name = f"{prefix}.{child}" if prefix else child
            if self._model.get_submodule(prefix)._modules[child] is None:
                continue
            try:
                new = self._replacement(name)
            except gr.InvalidRequest as error:
                raise gr.InvalidRequest(f"{name}: {error}") from None
            if new is None:
                yield from self.swaps(name)
            else:
                yield name, new.train(self._model.get_submodule(name).training)

    def _replacement(self, name: str) -> nn.Module | None:
        module = self._model.get_submodule(name)
        build: Callable[[str, Any], nn.Module]
        if name in self._ahead:
            return self._ahead.pop(name)
        if self._is_table(name, module):
            build, reasons = self._table, self.report.left
        elif isinstance(module, recognition.LINEAR) and not isinstance(module, gr.Linear):
            build, reasons = self._linear, self.report.left
        elif recognition.looks_like_experts(module):
            build, reasons = self._experts, self.report.left
        elif recognition.looks_gated(module):
            build, reasons = self._mlp, self.report.unfused
        else:
            return None
        if self._unread:
            self._unread.restore(name)
        try:
            return build(name, module)
        except gr.Unsupported as reason:
            if self._checkpoint and reasons is self.report.left and self._is_stored(name):
                raise self._checkpoint.refusal(f"it cannot stay quantized: {reason}") from None
            if build == self._table:
                raise gr.InvalidRequest(f"head={self._config.head!r}: {reason}") from None
            reasons[name] = str(reason)
            return None

    def _is_stored(self, name: str) -> bool:
        parts = ("weight", "gate_up_proj", "up_proj", "down_proj")
        return any(f"{name}.{part}" in self._stored for part in parts)

    def _above(self, name: str) -> list[nn.Module]:
        path = lora.stock_name(name).split(".")
        return [self._model.get_submodule(".".join(path[:i])) for i in range(len(path))]

    def _require_only_called(self, name: str, module: nn.Module) -> None:
        """Refuse a module if one above it would notice that it had been replaced."""
        own = lora.stock_name(name).rpartition(".")[2]
        for kind in map(type, self._above(name)):
            attributes, classes = uses(kind)
            gr.require(type(module).__name__ not in classes, f"{kind.__name__} asks for its class")
            for used in (b for a, b in attributes if a == own and b not in _KEPT):
                missed = hasattr(module, used) and not hasattr(nn.Module, used)
                gr.require(not missed, f"{kind.__name__} uses its {used}")

    def _require_wanted(self, name: str, module: nn.Module) -> None:
        if conflict := kit.adapter_conflict(self._model, name):
            raise gr.Unsupported(conflict)
        self._require_only_called(name, module)
        if self._is_stored(name):  # there is no stock layer that could hold it
            return
        listed = any(fnmatch.fnmatchcase(f".{name}.", f"*.{one}.*") for one in self._skip)
        gr.require(not listed, "skip names it")
        recorded = any(
            isinstance(module, kind) and (not under or f".{under}." in f".{name}.")
            for kind, under in self._recorders
        )
        gr.require(not recorded, "transformers finds it by its class, to record its outputs")

    def _require_ordinary(self, parameter: torch.Tensor) -> None:
        recognition.require_ordinary(parameter)

    def _require_linear(self, name: str, layer: Any) -> None:
        self._require_wanted(name, layer)
        gr.require(not lora.is_wrapper(layer), "it has an adapter")
        kind, exact = type(layer), recognition.LINEAR
        gr.require(kind in exact, f"it is a {kind.__name__}, which may do more than nn.Linear")
        recognition.require_unhooked(layer)
        gr.require(set(layer.state_dict()) <= {"weight", "bias"}, "it holds more than weights")
        for parameter in layer.parameters():
            self._require_ordinary(parameter)

    def _why_read(self, name: str) -> str | None:
        for kind in map(type, self._above(name)):
            if (lora.stock_name(name).rpartition(".")[2], "weight") in uses(kind).attributes:
                return f"{kind.__name__} reads its weight"
        return None

    def _why_plain(self, name: str) -> str | None:
        """Why a linear layer's weight must stay the parameter that it is."""
        if f"{name}.weight" in self._tied:
            return "its weight is tied"
        if reason := self._why_read(name):
            return reason
        own, above = lora.stock_name(name).rpartition(".")[2], self._above(name)
        if "experts" in above[-1]._modules and own in ("gate", "router"):
            return None if self._is_stored(name) else "it chooses the experts"
        return None

    def _read(
        self, checkpoint: StoredWeights, key: str, stock: torch.Tensor, transposed: bool
    ) -> layers.Weight:
        weight = checkpoint.read(key, stock, transposed)
        as_stored = self._act_quant == AS_STORED
        if (
            as_stored
            and isinstance(weight, gr.QTensor)
            and (how := checkpoint.act_quant(key, weight))
        ):
            self.act_quants[key] = how
        return weight.to(devices.device_of(self._model, key))

    def _act_quant_for(self, *keys: str) -> str | None:
        """That of weights which have been read, and are to run in one call."""
        if self._act_quant != AS_STORED:
            return self._act_quant
        first, *others = {self.act_quants.get(key) for key in keys}
        gr.require(not others, "its weights differ in their act_quant")
        return first

    def _weight(self, key: str, stock: torch.Tensor, transposed: bool) -> layers.Weight:
        """A parameter as `[..., N, K]`, in the format that it will run in."""
        dense = stock.detach().mT if transposed else stock.detach()
        if self._checkpoint and key in self._stored:
            return self._read(self._checkpoint, key, dense, transposed)
        return self._quantize(dense) if self._quantize else dense.contiguous()

    def _routed(
        self,
        keys: list[str],
        weight: layers.Weight,
        bias: Any,
        activation: Any = None,
        kind: Any = gr.Linear,
    ) -> Any:
        quantized = {"act_quant": self._act_quant_for(*keys), "x_dtype": self._model.dtype}
        options = quantized if isinstance(weight, gr.QTensor) else {}
        return kind(weight, bias, activation=activation, **options)

    def _linear(self, name: str, layer: Any) -> Any:
        self._require_linear(name, layer)
        turned = isinstance(layer, pytorch_utils.Conv1D)
        if reason := self._why_plain(name):
            gr.require(not turned and not self._is_stored(name), reason)
            routed = gr.Linear(layer.weight, layer.bias, pack=False)
            self.report.plain[name] = reason
        else:
            weight = self._weight(f"{name}.weight", layer.weight, turned)
            kind = layers.Conv1D if turned else gr.Linear
            later = None if turned else pointwise.activation_after(self._model, name)
            routed = self._routed([f"{name}.weight"], weight, layer.bias, later, kind)
            routed.activation = None  # it is packed for that, and its parent applies it
        self.report.linear.append(name)
        return routed

    def _is_table(self, name: str, module: nn.Module) -> bool:
        """Whether its weight has a row for each token, and is to be a `QTensor`."""
        if not isinstance(module, nn.Linear | nn.Embedding):
            return False
        key = f"{name}.weight"
        stored = key in self._stored and (key in self._tied or isinstance(module, nn.Embedding))
        return stored or self._head in self._tied.get(key, [key])

    def _table_weight(self, keys: list[str], stock: torch.Tensor) -> layers.Weight:
        head = self._config.head if self._head in keys else None
        if self._checkpoint and (stored := [k for k in keys if k in self._checkpoint.weights]):
            weight = self._read(self._checkpoint, stored[0], stock, False)
            if head not in (None, held := getattr(weight, "format", "a type that is expanded")):
                raise gr.InvalidRequest(f"head={head!r}: it is already stored as {held}")
            return weight
        if quantize := self._config.head_quantizer():
            return quantize(stock)
        gr.require(DENSE_FORMATS[str(head)] == stock.dtype, f"the model is {stock.dtype}")
        return stock.detach()

    def _table(self, name: str, module: Any) -> nn.Module:
        """An output layer or an embedding. All that are tied to it share its one `QTensor`."""
        keys = self._tied.get(f"{name}.weight", [f"{name}.weight"])
        embeddings, outputs = {}, {}
        for key in keys:
            owner, _, part = key.rpartition(".")
            one = self._model.get_submodule(owner)
            known = part == "weight" and isinstance(one, nn.Linear | nn.Embedding)
            gr.require(known, f"it is tied to {key}, which is no embedding's weight")
            if reason := self._why_read(owner):
                raise gr.Unsupported(reason)
            if isinstance(one, nn.Linear):
                self._require_linear(owner, one)
                outputs[owner] = one
            else:
                self._require_wanted(owner, one)
                embedding.require_plain_look_up(one)
                embeddings[owner] = one
        gr.require(len(outputs) < 2, f"{' and '.join(outputs)} are tied to each other")
        weight = self._table_weight(keys, module.weight)
        bias = next((layer.bias for layer in outputs.values()), None)
        stored = [key for key in keys if key in self.act_quants] or keys
        holder = self._routed(stored, weight, bias) if outputs else None
        if holder is None or (embeddings and holder.weight.layout.panel_rows is None):
            # From any other layout, each look-up would wait for the device and unpack many rows.
            plain = functools.partial(gr.Linear, pack=False)
            holder = self._routed(
                stored, gr.QTensor.cat([holder.weight]) if holder else weight, bias, kind=plain
            )
        self._ahead |= dict.fromkeys(outputs, holder)
        self._ahead |= {n: embedding.routed_embedding(m, holder) for n, m in embeddings.items()}
        self.report.linear += outputs
        self.report.embeddings += embeddings
        return self._ahead.pop(name)

    def _mlp(self, name: str, module: Any) -> nn.Module:
        self._require_wanted(name, module)
        inputs, output, glu = recognition.gated_mlp(module)
        for child in (*inputs, output):
            try:
                self._require_linear(f"{name}.{child}", layer := getattr(module, child))
                gr.require(type(layer) is nn.Linear, "it is not an nn.Linear")
                scaled = self._checkpoint and f"{name}.{child}" in self._checkpoint.column_scales
                gr.require(not scaled or child == output, "its input is scaled")
                if plain := self._why_plain(f"{name}.{child}"):
                    raise gr.Unsupported(plain)
            except gr.Unsupported as reason:
                raise gr.Unsupported(f"{child}: {reason}") from None
        first = [getattr(module, child) for child in inputs]
        forms = {(one.weight.shape, one.weight.dtype, one.bias is None) for one in first}
        gr.require(len(forms) == 1, "gate and up differ in shape, dtype or bias")

        try:
            weight = layers.join(
                [
                    self._weight(f"{name}.{child}.weight", layer.weight, False)
                    for child, layer in zip(inputs, first, strict=True)
                ]
            )
            self._act_quant_for(*(keys := [f"{name}.{child}.weight" for child in inputs]))
            down = self._linear(f"{name}.{output}", getattr(module, output))
        except gr.InvalidRequest as error:  # a layer's own fault is met again, under its name
            raise gr.Unsupported(str(error)) from None
        bias = None if first[0].bias is None else layers.join([one.bias.detach() for one in first])
        gate_up = self._routed(keys, weight, bias, glu, lora.Projection)
        fused = layers.GatedMLP(gate_up, down, inputs, output)
        self.report.linear[-1:-1] = [f"{name}.{child}" for child in inputs]
        self.report.fused.append(name)
        return fused

    def _experts(self, name: str, module: Any) -> nn.Module:
        self._require_wanted(name, module)
        activation, layout = (
            recognition.experts_activation(module),
            recognition.experts_layout(module),
        )
        if layout is None:
            raise gr.Unsupported("it does not declare its layout")
        for part, parameter in module.named_parameters():
            self._require_ordinary(parameter)
            gr.require(f"{name}.{part}" not in self._tied, "its weights are tied")
        parts = {"gate_up_proj" if layout.has_gate else "up_proj": activation, "down_proj": None}
        first, down = (
            self._routed(
                [f"{name}.{part}"],
                self._weight(f"{name}.{part}", getattr(module, part), layout.transposed),
                getattr(module, f"{part}_bias") if layout.has_bias else None,
                parts[part],
            )
            for part in parts
        )
        quantized = self._quantize is not None or self._is_stored(name)
        act_quant = self._act_quant_for(*(f"{name}.{part}" for part in parts))
        self.report.experts.append(name)
        kind = layers.Llama4Experts if recognition.is_llama4_experts(module) else layers.Experts
        return kind(first, down, layout.transposed, act_quant if quantized else None)

    def finish(self, attention: bool) -> None:
        """The last step, once the replacements are in place. `attention` is to be routed too."""
        model = self._model
        model.router_report = self.report
        lora.untranspose(model, layers.Conv1D)
        pointwise.fuse_activations(model)
        if self.report.embeddings:
            model.register_state_dict_post_hook(embedding.share_tied_entries)
        if attention:
            route_attention(model)
        if self._config.compile:
            Decoder(model)
