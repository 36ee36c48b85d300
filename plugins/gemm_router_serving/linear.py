"""Creates, packs and multiplies a linear layer's weight. A plugin adds its engine's base class."""

from typing import Any

import torch

import gemm_router as gr
from gemm_router_checkpoints.schemes import BLOCK
from gemm_router_serving.entries import (
    Entry,
    Share,
    has_row_scales,
    make_up,
    plan_entries,
    read_weight,
)
from gemm_router_serving.headers import check_headers
from gemm_router_serving.packed import Packed, Weight
from gemm_router_serving.parameters import is_swapped, make_parameter, swap_in
from gemm_router_serving.source import Source
from gemm_router_serving.warming import form_of, sizes, warm


class Linear:
    """A layer whose dense weight stays as it is, where a model may read it."""

    packed: Packed | None = None

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.packed is not None:
            return self.packed(x, bias)
        # The engines' parameters are subclasses, which `route` would send through the dispatcher.
        weight = layer.weight if torch.compiler.is_compiling() else layer.weight.data
        return gr.route(x, weight, bias)

    def announce(self, layer: Any, weight: Weight, dtype: torch.dtype) -> None:
        """Log the layer, and warm it."""
        engine, tokens, bias = self.source.engine, self.source.tokens, getattr(layer, "bias", None)
        engine.routes(self.source.name, weight)
        # Some layers hand their bias back, and only a row-parallel one's first rank adds it.
        biases = [None] if bias is None else [None, bias]

        def run(count: int) -> None:
            x = torch.zeros(count, weight.shape[1], dtype=dtype, device=weight.device)
            for one in biases:
                self.apply(layer, x, one)

        form = form_of(weight), self.source.act_quant, len(biases), tokens
        warm(engine, form, sizes(tokens), run)

    def leave_unpacked(self, layer: Any) -> None:
        """Serve `layer.weight` itself."""
        weight = layer.weight.data
        self.source.engine.start(weight.device)
        self.announce(layer, weight, weight.dtype)

    def pack(self, layer: Any, loaded: list[str], weight: Weight, dtype: torch.dtype) -> None:
        """Hold the weight in place of the `loaded` parameters, of which the codes are first."""
        if self.packed:
            self.packed.reload(weight)
        else:
            self.source.engine.start(weight.device)
            self.packed = Packed(weight, self.source.act_quant, dtype)
            self.announce(layer, self.packed.weight, dtype)
        swap_in(layer, loaded, {loaded[0]: self.packed.weight})


class QuantizedLinear(Linear):
    """The engine's loaders merge and cut the entries as they are stored. Then they are packed."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        source, rows = self.source, tuple(output_partition_sizes)
        share = Share(rows, input_size_per_partition, sum(rows) != output_size, input_size)
        self.share, self._dtype = share, params_dtype
        self._on_disk = {entry for entries in source.stored.values() for entry in entries}
        self.entries = {"weight": Entry((share.n, share.k), params_dtype, 0, 1)}
        if scheme := source.scheme:
            with source.refusing():
                g_idx = source.checkpoint.g_idx(self._on_disk)
                self.entries = plan_entries(scheme, share, params_dtype, g_idx)
                check_headers(source.stored, scheme, share)
            if scheme.span == BLOCK:
                layer.weight_block_size = list(BLOCK)
        # Dummy scales are all equal, and those of the real weights that follow will not be.
        self._by_row = len(rows) > 1 and source.engine.dummy
        layer.input_size_per_partition = input_size_per_partition  # MLA reads it, to dequantize
        self.loader = attributes["weight_loader"]
        self.add_parameters(layer)

    def add_parameters(self, layer: Any) -> None:
        """One for each entry, to load into."""
        for name, entry in self.entries.items():
            parameter = make_parameter(
                self.source.engine.parameters, entry, self.share, self.loader
            )
            layer.register_parameter(name, parameter)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> None:
        with self.source.refusing():
            raise gr.Unsupported("it is both quantized and tied to the embeddings")

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_swapped(getattr(layer, next(iter(self.entries)))):
            return
        if "bias" in self._on_disk and getattr(layer, "bias", None) is None:
            fault = "it has no bias, so the stored one is unused"
            self.source.checkpoint.warn(self.source.name, fault)
        with self.source.refusing():
            self.pack(layer, list(self.entries), self._read(layer), self._dtype)

    def _read(self, layer: Any) -> gr.QTensor:
        scheme, entries = self.source.scheme, self.entries
        if scheme is None:
            assert self.source.quantizer
            return self.source.quantizer(layer.weight.data)
        if self.packed and not scheme.act_order:
            # A reload need not bring it, and vLLM then leaves other bytes in its place.
            entries = {name: one for name, one in entries.items() if not name.endswith("g_idx")}
        loaded = {name: getattr(layer, name).data for name in entries}
        if self.source.engine.dummy and not self.packed:
            for name, entry in entries.items():
                make_up(name, entry, loaded[name], scheme.act_order)
        weight = read_weight(entries, loaded, scheme, self.share, self._by_row)
        if not self.packed:
            self._by_row = has_row_scales(weight)
        return weight
