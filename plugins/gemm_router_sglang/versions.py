"""The releases of SGLang that the plugin was tested with, and what it needs of another."""

import sglang

from gemm_router_serving.hooks import require_hooks

SERIES = ("1.0",)
_BASES = "sglang.srt.layers.quantization.base_config"
# Importing the plugin finds most of what is missing. The rest are methods that it wraps or
# overrides, which SGLang would stop calling in silence, or uses later.
HOOKS = (
    "gemm_router_sglang.config",
    "gemm_router_sglang.stock",
    "sglang.srt.model_loader.weight_utils:get_quant_config",
    f"{_BASES}:QuantizationConfig.apply_weight_name_mapper",
    f"{_BASES}:QuantizeMethodBase.process_weights_after_loading",
    f"{_BASES}:QuantizeMethodBase.restore_weights_before_loading",
    f"{_BASES}:FusedMoEMethodBase.create_moe_runner",
    "sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE._weight_loader_expert_ids",
)


def require_sglang() -> None:
    """Raise if this release is untested and lacks a hook."""
    require_hooks("SGLang", sglang.__version__, SERIES, HOOKS)
