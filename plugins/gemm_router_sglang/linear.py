"""SGLang's methods for linear layers and output heads."""

import functools
import types
from typing import Any

import torch
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)

from gemm_router_checkpoints.schemes import BLOCK
from gemm_router_serving.linear import Linear, QuantizedLinear
from gemm_router_serving.parameters import is_swapped, make_parameter, swap_out


class _Method(LinearMethodBase):  # type: ignore[misc]
    """Not SGLang's method for dense layers, whose `weight` its models feel free to multiply by."""

    def apply_into(
        self, layer: Any, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


class RoutedQuantizedMethod(QuantizedLinear, _Method):
    """For a layer that is quantized on disk, or while it loads."""

    quant_config = types.SimpleNamespace(weight_block_size=list(BLOCK))  # the loaders look here

    def add_parameters(self, layer: Any) -> None:
        super().add_parameters(layer)
        if inverse := self.entries.get("weight_scale_inv"):
            # Llama's loader renames it, so both names lead to the same memory.
            twin = make_parameter(self.source.engine.parameters, inverse, self.share, self.loader)
            twin.data = layer.weight_scale_inv.data
            layer.register_parameter("weight_scale", twin)

    def process_weights_after_loading(self, layer: Any) -> None:
        if "weight_scale_inv" in self.entries and hasattr(layer, "weight_scale"):
            del layer.weight_scale
        super().process_weights_after_loading(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self.packed and is_swapped(getattr(layer, next(iter(self.entries)))):
            swap_out(layer)
            with torch.device(self.packed.weight.device):
                self.add_parameters(layer)


class RoutedDenseMethod(Linear, _Method):
    """It packs on a CPU. Elsewhere models may read `.weight`."""

    def create_weights(self, layer: Any, *sizes: Any, **rest: Any) -> None:
        create = UnquantizedLinearMethod().create_weights
        self._create = functools.partial(create, layer, *sizes, **rest)
        self._create()

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data
        if weight.dim() != 2:  # it is packed already, or is Mamba's convolution
            return
        if weight.is_cpu and not self.source.is_read_directly:
            with self.source.refusing():
                self.pack(layer, ["weight"], weight, weight.dtype)
        else:
            self.leave_unpacked(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self.packed and is_swapped(layer.weight):
            swap_out(layer)
            self._create()
            # An update may leave this layer out.
            layer.weight.data = self.packed.weight.dequantize(layer.params_dtype)


class RoutedHeadMethod(Linear, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """It never packs: a reload of tied embeddings would leave the packed copy stale."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.leave_unpacked(layer)


WEIGHT_LOADER_V2_SUPPORTED.append(RoutedQuantizedMethod.__name__)
