"""vLLM's methods for linear layers and output heads. They run in the workers."""

from typing import Any

from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from gemm_router_serving.linear import Linear, QuantizedLinear
from gemm_router_serving.parameters import is_swapped


@register_weight_loader_v2_supported_method
class RoutedDenseMethod(Linear, UnquantizedLinearMethod):  # type: ignore[misc]
    """It packs where vLLM's own method does, on a CPU. Elsewhere models may read `.weight`."""

    supports_pre_processed_weights = False
    packs_for_the_router = current_platform.is_cpu()

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_swapped(layer.weight):
            return
        weight = layer.weight.data
        if weight.dim() != 2 or weight.is_meta:  # Mamba keeps a convolution in a linear layer
            super().process_weights_after_loading(layer)
        elif weight.device.type != "cpu" or getattr(layer, "_cpu_skip_gemm_dispatch", False):
            self.leave_unpacked(layer)
        else:
            with self.source.refusing():
                self.pack(layer, ["weight"], weight, weight.dtype)


class RoutedHeadMethod(Linear, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """It never packs: a reload of tied embeddings would leave the packed copy stale."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if not layer.weight.is_meta:
            self.leave_unpacked(layer)


@register_weight_loader_v2_supported_method
class RoutedQuantizedMethod(QuantizedLinear, LinearMethodBase):  # type: ignore[misc]
    """For a layer that is quantized on disk, or while it loads."""

    packs_for_the_router = True
