"""The releases of vLLM that the plugin was tested with, and what it needs of another."""

from gemm_router_serving.hooks import require_hooks

SERIES = ("0.35", "0.36")
_LAYERS = "vllm.model_executor.layers"
_CONFIG = f"{_LAYERS}.quantization.base_config:QuantizationConfig"
_EXPERTS = f"{_LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase"
# Importing the plugin finds most of what is missing. The rest are methods that it overrides, which
# vLLM would stop calling in silence, or uses later.
HOOKS = (
    "gemm_router_vllm.methods",
    f"{_CONFIG}.override_quantization_method",
    f"{_CONFIG}.maybe_update_config",
    f"{_CONFIG}.apply_vllm_mapper",
    f"{_CONFIG}.get_checkpoint_weight_mapper",
    f"{_CONFIG}.get_cache_scale_mapper",
    f"{_LAYERS}.linear:LinearMethodBase.process_weights_after_loading",
    f"{_LAYERS}.linear:LinearMethodBase.tie_weights",
    f"{_LAYERS}.fused_moe:RoutedExperts.expert_map",
    f"{_LAYERS}.fused_moe.expert_map_manager:ExpertMapManager.map_global_to_local",
    f"{_EXPERTS}.apply",
    f"{_EXPERTS}.maybe_roundup_sizes",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.track_weights_loading",
    "vllm.transformers_utils.config:get_safetensors_params_metadata",
)


def require_vllm(version: str) -> None:
    """Raise if this release is untested and lacks a hook."""
    require_hooks("vLLM", version, SERIES, HOOKS)
