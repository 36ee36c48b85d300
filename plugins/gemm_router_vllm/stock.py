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

from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_serving import NAME
from gemm_router_serving.engine import CURE, asks_for_the_router, has_amx, is_misread_by_engines
from gemm_router_serving.quantizing import requested

log = init_logger("vllm.gemm_router")  # under vLLM's name, so that it has vLLM's handlers


def _routes_everything() -> bool:
    """On a CPU, and where the user's settings ask for the router's own kernels."""
    return bool(current_platform.is_cpu() or asks_for_the_router(envs.VLLM_BATCH_INVARIANT))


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


def quantization_for(config: dict[str, Any], model: Any) -> str:
    """The name of the method that serves a quantized checkpoint: ours, or one of vLLM's."""
    ours = QuantizationConfig(config)
    requested(is_quantized=True)  # which is refused, whoever serves the checkpoint
    if _routes_everything() or is_misread_by_engines(ours):
        return NAME
    try:
        name = _own_method(config, model)
    except ValueError as error:
        log.info_once("Routing this checkpoint's layers, since vLLM refuses it: %s", str(error))
        return NAME
    warn_of_unknown(ours.method, ours.unknown)
    log.info_once("Leaving this checkpoint's layers to vLLM's %s kernels. %s", name, CURE)
    return name


def keeps_dense() -> str | None:
    """Why vLLM may do better than `F.linear`, which is where an untuned dense call goes."""
    if _routes_everything():
        return None
    config = get_current_vllm_config_or_none()
    chosen = config is not None and config.kernel_config.linear_backend != "auto"
    special = current_platform.is_rocm() or envs.VLLM_BATCH_INVARIANT or chosen
    return f"it has dense kernels of its own here. {CURE}" if special else None


def keeps_dense_experts() -> str | None:
    """Why vLLM's own kernels should run them."""
    if asks_for_the_router(envs.VLLM_BATCH_INVARIANT) or (
        current_platform.is_cpu() and not has_amx()
    ):
        return None
    return f"its fused kernels are proven on this device, and the router's are not. {CURE}"
