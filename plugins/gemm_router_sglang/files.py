"""Reads what a checkpoint says of itself, which SGLang rewrites or does not hand to a method."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from sglang.srt.model_loader.checkpoint_quantization import resolve_checkpoint_quant_spec
from sglang.srt.model_loader.weight_utils import download_weights_from_hf
from transformers.utils import cached_file

_INDEX = "model.safetensors.index.json"


def quantization_config(model: Any) -> dict[str, Any]:
    """That of a `ModelConfig`, or an empty one. ModelOpt's older exports have a file for it."""
    if spec := resolve_checkpoint_quant_spec(model.hf_config):
        return dict(spec.config)
    path = cached_file(
        model.model_path,
        "hf_quant_config.json",
        revision=model.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return dict(json.loads(Path(path).read_text())) if path else {}


def headers(model: Any, load: Any) -> dict[str, dict[str, Any]]:
    """Each tensor's type and shape. It downloads the weights, as the loader is about to."""
    if not (folder := Path(model.model_path)).is_dir():
        if load.load_format == "dummy":
            return {}
        patterns = ["*.safetensors", _INDEX]
        where = model.model_path, load.download_dir, patterns, model.revision
        folder = Path(download_weights_from_hf(*where, ignore_patterns=load.ignore_patterns))
    files = set(folder.glob("*.safetensors"))
    if (folder / _INDEX).exists():
        listed = json.loads((folder / _INDEX).read_text())["weight_map"].values()
        files &= {folder / name for name in set(listed)}
    found = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  It is no mapping.
                tensor = file.get_slice(name)
                found[name] = {"dtype": tensor.get_dtype(), "shape": tensor.get_shape()}
    return found
