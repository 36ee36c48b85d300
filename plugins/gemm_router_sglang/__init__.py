"""Runs SGLang's layers through the router: `sglang serve MODEL --quantization gemm_router`."""

from collections.abc import Callable
from typing import Any

from gemm_router_serving import NAME

__all__ = ["register"]


def _verify_quantization(stock: Callable[[Any], None], model: Any) -> None:
    if str(model.quantization).lower() != NAME:
        stock(model)
        return
    from gemm_router_sglang.versions import require_sglang

    require_sglang()
    from gemm_router_sglang.stock import choose_method

    choose_method(model, stock)


def _get_quant_config(stock: Callable[..., Any], model_config: Any, *args: Any, **rest: Any) -> Any:
    if model_config.quantization != NAME:
        return stock(model_config, *args, **rest)
    from gemm_router_sglang.config import config_for

    return config_for(model_config, *args, **rest)


def register() -> None:
    """Make the option known. SGLang calls this in each of its processes, whether it is on or off.

    SGLang lets its own methods claim a checkpoint first, and shows a method only some of the files.
    So the two functions that do that are wrapped. Without the option, each just calls SGLang's.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import QUANTIZATION_CHOICES

    QUANTIZATION_CHOICES.append(NAME)
    for target, hook in (
        ("configs.model_config.ModelConfig._verify_quantization", _verify_quantization),
        ("model_loader.weight_utils.get_quant_config", _get_quant_config),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
