"""What stays with vLLM on a GPU, where the router has nothing that is known to be faster.

The `marlin` backend would run vLLM's own kernel, and with a launch more, to clear its locks.
"""

import copy
from typing import Any, get_args

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import QuantizationMethods, get_quantization_config
from vllm.platforms import current_platform

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_vllm.versions import NAME

log = init_logger("vllm.gemm_router")  # under vLLM's name, so that it has vLLM's handlers
_CURE = "To route them anyway, name backends in GEMM_ROUTER_BACKENDS"


def _routes_everything() -> bool:
    """On a CPU, and where the user's settings ask for the router's own kernels."""
    with gr.settings() as settings:
        invariant = settings.batch_invariant and not envs.VLLM_BATCH_INVARIANT
        return bool(current_platform.is_cpu() or settings.backends or invariant)


def _own_method(config: dict[str, Any], model: Any) -> str:
    """The one that vLLM would pick without the option. Raises `ValueError` where it would."""
    claims = (
        get_quantization_config(name).override_quantization_method(config, None, hf_config=model)
        for name in get_args(QuantizationMethods)
    )
    name: str = next(filter(None, claims), config["quant_method"])
    current_platform.verify_quantization(name)
    oldest = get_quantization_config(name).from_config(copy.deepcopy(config)).get_min_capability()
    capability = current_platform.get_device_capability()
    if capability is not None and capability.to_int() < oldest:
        raise ValueError(f"{name} needs a compute capability of {oldest / 10}")
    return name


def _is_misread_by_vllm(config: QuantizationConfig) -> bool:
    """Its readers of these three schemes skip keys that they do not know, such as `rotation`."""
    inverse = config.values.get("weight_scale_semantics")
    odd = config.obstacle or config.rotated or inverse
    return config.method in ("gptq", "awq", "fp8") and bool(odd)


def quantization_for(config: dict[str, Any], model: Any) -> str:
    """The name of the method that serves a quantized checkpoint: ours, or one of vLLM's."""
    ours = QuantizationConfig(config)
    if _routes_everything() or _is_misread_by_vllm(ours):
        return NAME
    try:
        name = _own_method(config, model)
    except ValueError as error:
        log.info_once("Routing this checkpoint's layers, since vLLM refuses it: %s", str(error))
        return NAME
    warn_of_unknown(ours.method, ours.unknown)
    log.info_once("Leaving this checkpoint's layers to vLLM's %s kernels. %s", name, _CURE)
    return name


def keeps_dense() -> bool:
    """Whether vLLM may do better than `F.linear`, which is where an untuned dense call goes."""
    config = get_current_vllm_config_or_none()
    chosen = config is not None and config.kernel_config.linear_backend != "auto"
    special = current_platform.is_rocm() or envs.VLLM_BATCH_INVARIANT or chosen
    if _routes_everything() or not special:
        return False
    log.info_once("Leaving dense layers to vLLM's kernels. %s", _CURE)
    return True
