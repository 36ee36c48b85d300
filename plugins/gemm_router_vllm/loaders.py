"""Two changes to vLLM's loaders, for which a quantization method has no hook."""

import functools
import sys
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from gemm_router_serving import NAME


@functools.cache
def track_loaded_weights() -> None:
    """Turn the check for missing tensors back on, which any `--quantization` turns off.

    Models that the plugin does not serve, and a user's own `enable_weights_track`, are left alone.
    """
    load_weights, track = DefaultModelLoader.load_weights, DefaultModelLoader.track_weights_loading

    @functools.wraps(load_weights)
    def tracked(loader: Any, model: Any, model_config: Any) -> None:
        chosen = loader.enable_weights_track
        if chosen is None and model_config.quantization == NAME:
            loader.enable_weights_track = True
        try:
            load_weights(loader, model, model_config)
        finally:
            loader.enable_weights_track = chosen

    def by_any_name(loader: Any, model: Any, loaded: Any, *args: Any, **rest: Any) -> None:
        """A shared expert may be loaded under one of its names, and looked for under another."""
        if loaded is not None:
            named = dict(model.named_parameters(remove_duplicate=False))
            found = {id(named[name]) for name in loaded if name in named}
            loaded = {*loaded, *(name for name, one in named.items() if id(one) in found)}
        track(loader, model, loaded, *args, **rest)

    DefaultModelLoader.load_weights = tracked
    DefaultModelLoader.track_weights_loading = by_any_name


@functools.cache
def reload_packed_layers_one_by_one() -> None:
    """vLLM would write a checkpoint's bytes straight into their memory, which has another size."""
    direct: Any = sys.modules.get("vllm.model_executor.model_loader.reload.direct")
    if (stock := getattr(direct, "_module_refusal", None)) is None:
        return  # an older release has no direct reload, and a newer one refuses it when it starts

    def refusal(model: Any) -> Any:
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        packs = any(getattr(method, "packs_for_the_router", False) for method in methods)
        return f"--quantization {NAME}" if packs else stock(model)

    direct._module_refusal = refusal
