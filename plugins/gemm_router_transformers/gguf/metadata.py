"""Makes a model's config from a GGUF file's metadata, so that it computes what llama.cpp does.

transformers' own reading leaves out RoPE scaling, some head sizes and Mixtral's experts, and lacks
Granite MoE. So this takes only its table of the keys that all of these architectures share.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

import gemm_router as gr
from gemm_router_transformers.gguf.files import Tensor, refusal

ROPE_FACTORS = "rope_freqs.weight"
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3": "gemma3_text",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_HARMLESS = (
    "expert_used_count",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
)
_ORIGINAL = "original_max_position_embeddings"
Values = dict[str, Any]


def _take(keys: Values, key: str) -> Any:
    gr.require(key in keys, f"its metadata has no {key}")
    return keys.pop(key)


def _rope_from_factors(factors: torch.Tensor, theta: float, context: int) -> Values:
    """llama.cpp stores Llama 3's scaling as the number that divides each frequency."""
    most = float(factors.max())
    turns = (
        8192 / (2 * math.pi) * theta ** -(torch.arange(len(factors), device="cpu") / len(factors))
    )
    share = ((turns - 1) / 3).clamp(0, 1)
    if torch.allclose(factors, 1 / ((1 - share) / most + share), rtol=1e-4):
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}
        return {"rope_type": "llama3", "factor": most} | bands
    # This holds any factors, but it branches on the length, which splits a compiled graph.
    each = {"short_factor": factors.tolist(), "long_factor": factors.tolist(), _ORIGINAL: context}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | each


def _rope(keys: Values, factors: Tensor | None, values: Values) -> Values:
    theta, context = values.pop("rope_theta"), values["max_position_embeddings"]
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", None) or keys.pop("rope.scale_linear", None) or 1.0
    gr.require(kind in ("none", "linear", "yarn"), f"its rope.scaling.type is {kind!r}")
    scaled = kind != "none" and factor != 1
    rope: Values = {"rope_type": kind, "factor": factor} if scaled else {"rope_type": "default"}
    if scaled and kind == "yarn":
        rope[_ORIGINAL] = keys.pop("rope.scaling.original_context_length", context)
    if factors is not None:
        if scaled or factors.shape != (values["head_dim"] // 2,):
            raise refusal(factors.name, "it does not fit the size of a head, or rope.scaling")
        rope = _rope_from_factors(factors.expand(torch.float32), theta, context)
    return rope | {"rope_theta": theta}


def _gemma3(keys: Values, values: Values) -> Values:
    layers, window = values["num_hidden_layers"], keys.pop("attention.sliding_window", 0)
    sliding = keys.pop("attention.sliding_window_pattern", 6)
    if isinstance(sliding, int):
        sliding = [not sliding or (index + 1) % sliding for index in range(layers)]
    local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", 10000.0)}
    # No key has this. llama.cpp too knows the 27B model, which alone differs, by its depth.
    width = values["hidden_size"] // values["num_attention_heads"]
    return {
        "query_pre_attn_scalar": width if layers == 62 else values["head_dim"],
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": ["sliding_attention" if s and window else "full_attention" for s in sliding],
        "rope_parameters": {
            "full_attention": values["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": keys.pop("final_logit_softcapping", None) or None,
    }


def _values(architecture: str, keys: Values, tensors: Mapping[str, Tensor]) -> Values:
    """It removes each of `keys` that it applies."""
    if "token_embd.weight" not in tensors:
        raise refusal("token_embd.weight", "missing from its files")
    keys.setdefault("vocab_size", tensors["token_embd.weight"].shape[0])
    keys.setdefault("attention.head_count_kv", keys.get("attention.head_count"))
    keys.setdefault("rope.freq_base", 10000.0)
    values = {name: _take(keys, key) for key, name in GGUF_CONFIG_MAPPING["qwen2"].items() if name}
    for name, value in values.items():
        gr.require(isinstance(value, int | float) and value > 0, f"its {name} is {value!r}")
    head = keys.pop("attention.key_length", values["hidden_size"] // values["num_attention_heads"])
    for key in ("attention.value_length", "rope.dimension_count"):
        gr.require(keys.pop(key, head) == head, f"its {key} is not the size of a head, {head}")
    values |= {
        "model_type": _MODEL_TYPES[architecture],
        "head_dim": head,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    values["rope_parameters"] = _rope(keys, tensors.get(ROPE_FACTORS), values)
    if experts := keys.pop("expert_count", 0):
        values["num_local_experts"] = experts
        values["num_experts_per_tok"] = _take(keys, "expert_used_count")
    if architecture == "llama":
        values |= (
            {"model_type": "mixtral"} if experts else {"mlp_bias": "blk.0.ffn_up.bias" in tensors}
        )
    elif architecture == "gemma3":
        values |= _gemma3(keys, values)
    elif architecture == "qwen3moe":  # llama.cpp always normalises the chosen experts' weights
        values["moe_intermediate_size"] = _take(keys, "expert_feed_forward_length")
        values["norm_topk_prob"] = True
    elif architecture == "granitemoe":
        keys.setdefault("attention.scale", head**-0.5)
        values |= {name: keys.pop(key, 1.0) for key, name in _GRANITE_SCALES.items()}
    return values


def _special_tokens(metadata: Mapping[str, Any]) -> Values:
    bos, pad, *ends = (
        metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "padding", "eos", "eot", "eom")
    )
    first, *more = [token for token in dict.fromkeys(ends) if token is not None] or [None]
    return {
        "bos_token_id": bos,
        "pad_token_id": pad,
        "eos_token_id": [first, *more] if more else first,
    }


def config_values(path: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Values:
    """What config.json would hold."""
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    try:
        known = ", ".join(_MODEL_TYPES)
        gr.require(architecture in _MODEL_TYPES, f"it is a {architecture}, and not one of {known}")
        values = _values(architecture, keys, tensors)
    except gr.Unsupported as reason:
        raise refusal(path, str(reason)) from None
    if unknown := [prefix + key for key in keys if key not in _HARMLESS]:
        warnings.warn(
            f"gguf checkpoint: its metadata has {', '.join(unknown)}, which gemm-router does not "
            "know and ignores. If that changes what the model computes, its output is wrong",
            gr.RouterWarning,
            stacklevel=2,
        )
    return values | _special_tokens(metadata)
