"""Finds where a checkpoint says how it is quantized: in its config, or in a file beside that."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gemm_router as gr
from gemm_router_transformers.files import open_tensors

Find = Callable[[str], str | None]  # the path of one of the checkpoint's files, if it has that


def as_dict(settings: Any) -> dict[str, Any]:
    """A `quantization_config`, which may be an object."""
    return dict(settings.to_dict() if hasattr(settings, "to_dict") else settings)


def _read_json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise gr.InvalidRequest(f"{path} is damaged: {error}") from None


def _holds_codes(config: Any, settings: dict[str, Any], find: Find) -> bool:
    """Dense folders have been left with such a file too. It also finds AutoGPTQ's weights."""
    if index := find("model.safetensors.index.json"):
        return any(key.endswith(".qweight") for key in _read_json(index).get("weight_map", ()))
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    for stem in ("model", Path(str(settings.get("model_file_base_name") or usual)).name):
        if path := find(f"{stem}.safetensors"):
            if stem != "model":
                config.transformers_weights = f"{stem}.safetensors"
            return any(key.endswith(".qweight") for key in open_tensors([path]))
    return False


def take_quantization(config: Any, find: Find) -> dict[str, Any] | None:
    """The checkpoint's `quantization_config`, which is taken out of `config`."""
    found = None
    for holder in (config.get_text_config(decoder=True), config):
        found = vars(holder).pop("quantization_config", None) or found
    if found is not None:
        return as_dict(found)
    # The earlier releases of ModelOpt, AutoGPTQ and AutoAWQ say so only in a file of their own.
    if path := find("hf_quant_config.json"):
        return _read_json(path) | {"quant_method": "modelopt"}
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if (path := find(name)) and _holds_codes(config, settings := _read_json(path), find):
            return {"quant_method": method} | settings
    return None
