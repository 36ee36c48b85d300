"""What stays with SGLang on a GPU, where the router has nothing that is known to be faster."""

import copy
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.utils import get_device_capability, is_cpu

from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_serving import NAME
from gemm_router_serving.engine import CURE, asks_for_the_router, has_amx, is_misread_by_engines
from gemm_router_serving.quantizing import requested
from gemm_router_sglang.files import quantization_config

log = logging.getLogger("sglang.gemm_router")


def keeps_dense() -> str | None:
    """Why SGLang's own kernels should run dense layers and experts."""
    if asks_for_the_router() or (is_cpu() and not has_amx()):
        return None
    return f"its dense kernels are proven on this device, and the router's are not. {CURE}"


def _try_stock(model: Any, config: dict[str, Any], verify: Callable[[Any], None]) -> str | None:
    """The method that SGLang would pick without the option. Raises `ValueError` where it would."""
    trial = copy.copy(model)  # its check rewrites the checkpoint's config
    trial.quantization, trial.hf_config = None, copy.deepcopy(model.hf_config)
    verify(trial)
    name: str | None = trial.quantization
    if name is not None:
        stock = get_quantization_config(name).from_config(config | {"packed_modules_mapping": {}})
        oldest, (major, minor) = stock.get_min_capability(), get_device_capability()
        if major is not None and 10 * major + minor < oldest:
            raise ValueError(f"{name} needs a compute capability of {oldest / 10}")
    return name


def choose_method(model: Any, verify: Callable[[Any], None]) -> None:
    """Set a `ModelConfig`'s method to ours or to SGLang's. `verify` is SGLang's own way to."""
    model.quantization, config = NAME, quantization_config(model)
    ours = QuantizationConfig(config)
    if requested(bool(config)) or is_cpu() or asks_for_the_router() or is_misread_by_engines(ours):
        return
    try:
        name = _try_stock(model, copy.deepcopy(config), verify)
    except ValueError as error:
        log.info("Routing this checkpoint's layers, since SGLang refuses it: %s", error)
        return
    warn_of_unknown(ours.method, ours.unknown)
    log.info("Leaving this checkpoint's layers to SGLang's %s kernels. %s", name or "dense", CURE)
    model.quantization = None
    verify(model)
