"""The products that `load` would route, from a model's config alone: the command's `--model`.

It converts a model that has no weights, so the layers are fused and left just as `load` has them.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import gemm_router as gr
from gemm_router import kit
from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_checkpoints.schemes import WHOLE, Scheme
from gemm_router_transformers import layers, pointwise
from gemm_router_transformers.checkpoint import OWN
from gemm_router_transformers.config import GemmRouterConfig
from gemm_router_transformers.conversion import Conversion
from gemm_router_transformers.declaration import take_quantization
from gemm_router_transformers.loading import _class_for, _finder, _read_config
from gemm_router_transformers.sharding import Sharding

Product = dict[str, Any]  # the fields of the command's `ModelLayer`
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk")


class _Weightless(Conversion):
    def _require_ordinary(self, parameter: torch.Tensor) -> None:
        """Every parameter is on the meta device."""


def _storage(scheme: Scheme) -> Product:
    """The format and the options of `gr.quantize` that give such a weight."""
    name = scheme.format or scheme.reader
    gr.require(name in kit.FORMATS, "its config does not name the format")
    rows, columns = (-1 if size == WHOLE else size for size in scheme.span)
    if name == "fp8" and columns == 128:
        name = "fp8_block"
    if name.startswith("int") and columns > 0:  # a larger group is read as several
        columns = next((size for size in (128, 64, 32) if columns % size == 0), columns)
    options = {
        option: value
        for option, choices in kit.FORMATS[name].options.items()
        for value, block in choices.values.items()
        if block == (rows, columns) and scheme.format
    }
    if scheme.symmetric is False and "symmetric" in kit.FORMATS[name].options:
        options["symmetric"] = False
    return {"format": name, "options": options, "act_order": scheme.act_order}


class _Outline:
    def __init__(
        self, model: Any, stored: QuantizationConfig | None, quantize: str | None, ranks: Sharding
    ) -> None:
        self._model, self._stored, self._quantize, self._ranks = model, stored, quantize, ranks
        self._conversion = _Weightless(model, GemmRouterConfig())
        names = {module: name for name, module in model.named_modules()}
        self._head = names.get(model.get_output_embeddings())
        # A vision or audio tower does not run for each token.
        has_towers = model.config.get_text_config(decoder=True) is not model.config
        self._decoder = names.get(model.get_decoder(), "") if has_towers else ""

    def _runs(self, name: str) -> bool:
        return name == self._head or name.startswith(self._decoder)

    def _storage(self, name: str, of_experts: bool = False) -> Product:
        """It is empty for a dense weight."""
        stored = self._stored
        if name in self._conversion.report.plain:
            return {}
        if stored is None:
            return {"format": self._quantize} if self._quantize else {}
        # These two list every layer that they leave. The others pass over some unasked.
        lists_all = stored.method in ("compressed-tensors", "modelopt")
        if name == self._head and not (lists_all or stored.values.get("lm_head")):
            return {}
        if (stored.method == "mxfp4" and not of_experts) or stored.lists_as_dense(name):
            return {}
        return _storage(stored.candidates(name)[0]) if stored.settings(name) else {}

    def _product(self, name: str, layer: Any, storage: Product) -> Product:
        n, k = layer.weight.shape[-2:]
        return storage | {
            "name": name.rpartition(".")[2],
            "n": n,
            "k": k,
            "dtype": self._model.dtype,
            "activation": layer.activation,
            "bias": layer.bias is not None,
            "plain": name in self._conversion.report.plain,
        }

    def _linear(self, name: str, layer: Any, parts: int = 1) -> Product:
        product = self._product(name, layer, self._storage(name))
        n, k = self._ranks.linear(name, product["n"] // parts, product["k"], name == self._head)
        return product | {"n": n, "k": k}

    def _joined(self, name: str, module: Any) -> Iterator[Product]:
        """The two layers of a fused MLP. Gate and up stay apart if they are stored differently."""
        for own, stock in ((module._joined, module._pair), (module._output, ())):
            layer, stock = getattr(module, own), stock or (own,)
            first, *others = (self._linear(f"{name}.{one}", layer, len(stock)) for one in stock)
            alike = all(other | {"name": first["name"]} == first for other in others)
            if not others or (alike and not first.get("act_order")):
                yield first | {"name": own, "n": first["n"] * len(stock)}
            else:
                yield from (one | {"activation": None} for one in (first, *others))

    def _experts(self, name: str, module: Any) -> Iterator[Product]:
        block = self._model.get_submodule(name.rpartition(".")[0])
        holders = (*block.modules(), self._model.config.get_text_config(decoder=True))
        found = (getattr(holder, key, None) for holder in holders for key in _TOP_K)
        top_k = next((value for value in found if isinstance(value, int)), None)
        if top_k is None:
            raise gr.Unsupported(f"nothing says how many experts of {name} a token chooses")
        gated = not isinstance(module.gate_up_proj.activation, str)
        first = "gate_proj" if gated else "up_proj"
        for own, stock in (("gate_up_proj", first), ("down_proj", "down_proj")):
            storage = self._storage(f"{name}.0.{stock}", of_experts=True)
            product = self._product(f"{name}.{own}", getattr(module, own), storage)
            down = own == "down_proj"
            experts, n, k = self._ranks.experts(
                name, getattr(module, own).weight.shape, down, gated
            )
            rows = top_k * experts / module.num_experts
            sizes = {"experts": experts, "n": n, "k": k, "rows": rows}
            yield product | sizes | {"name": f"experts.{own}", "summed": down}

    def products(self) -> Iterator[Product]:
        for name, layer in self._conversion.swaps():
            if not self._runs(name):
                continue
            if isinstance(layer, layers.Experts):
                yield from self._experts(name, layer)
            elif isinstance(layer, nn.Linear):
                fused = type(layer) is gr.Linear and pointwise.activation_after(self._model, name)
                yield self._linear(name, layer) | {"activation": fused or None}
            else:
                yield from self._joined(name, layer)
        if left := [pair for pair in self._conversion.report.left.items() if self._runs(pair[0])]:
            text = "{} layers would not be routed, and are not shown, such as {}: {}"
            warnings.warn(text.format(len(left), *left[0]), gr.RouterWarning, stacklevel=2)


def _checkpoint(settings: dict[str, Any] | None, quantize: str | None) -> QuantizationConfig | None:
    if settings is None:
        return None
    stored = QuantizationConfig(settings)
    if stored.method == OWN:
        gr.require(quantize, "its config does not name the format, so give --format")
        return None
    gr.require(not quantize, f"it is already a {stored.method} checkpoint, so drop --format")
    gr.require(not stored.obstacle, f"{stored.method} checkpoint: {stored.obstacle}")
    warn_of_unknown(stored.method, stored.unknown)
    return stored


def products_of(name: str, quantize: str | None, tp: int, ep: int) -> list[Product]:
    """One rank's products, layer by layer. `name` is a folder, or a name on the hub."""
    try:
        config, options = _read_config(name, {"trust_remote_code": False})
        settings = take_quantization(config, _finder(name, options))
    except (OSError, ValueError) as error:
        raise gr.InvalidRequest(f"cannot read the config of {name}: {error}") from None
    floats = (torch.float32, torch.float16, torch.bfloat16)
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    kind = _class_for(config)
    build = getattr(kind, "from_config", None) or kind._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype if dtype in floats else torch.bfloat16)
    ranks = Sharding(model, tp, ep)
    try:
        products = list(
            _Outline(model, _checkpoint(settings, quantize), quantize, ranks).products()
        )
        gr.require(products, "it has no layer that would be routed")
        ranks.require_used()
    except gr.Unsupported as reason:
        raise gr.InvalidRequest(f"{name}: {reason}") from None
    return products
