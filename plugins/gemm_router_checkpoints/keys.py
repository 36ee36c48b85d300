"""Every key that the known writers put in a `quantization_config`, and what is done about it.

The keys are those of GPTQModel 7.7, AutoGPTQ 0.7, AutoAWQ 0.2, AutoRound 0.16, compressed-tensors
0.21, ModelOpt 0.49, bitsandbytes 0.51 and transformers 5.27.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gemm_router as gr

Config = Mapping[str, Any]


class Applied(NamedTuple):
    """A key that says how layers are stored, which `schemes` or `config` reads."""


class Harmless(NamedTuple):
    """A key that cannot change the values that the stored tensors mean."""


class Refused(NamedTuple):
    """A key that asks for what is not implemented, unless it is empty or has an `allowed` value."""

    reason: str
    allowed: tuple[str, ...] = ()


class Section(NamedTuple):
    """A key whose value has keys of its own. With `many`, it maps names to such values."""

    keys: Mapping[str, "Rule"]
    many: bool = False


Rule = Applied | Harmless | Refused | Section


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_ROTATED = Refused("its layers' inputs would have to be rotated")
_LOW_RANK = Refused("a low-rank correction would have to run beside its layers")

_COMMON = {
    **_each(Applied(), "quant_method"),
    # Which layers are dense. The tensors outrank these, where their names can be read.
    **_each(Applied(), "ignore ignored_layers exclude_modules modules_to_not_convert"),
    **_each(Harmless(), "lm_head modules_to_convert block_name_to_quantize to_quant_block_names"),
    # Who wrote it, and how another loader should run it.
    **_each(Harmless(), "producer provider dequantize run_compressed use_optimized_inference"),
}

# AutoRound adds these to each format that it exports.
_AUTOROUND = {
    **_each(
        Harmless(),
        """autoround_version amp batch_size dataset enable_minmax_tuning enable_norm_bias_tuning
        enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples
        quant_block_list regex_config scale_dtype seqlen supported_types""",
    ),
    # Leaving activations and the KV cache unrounded only keeps more of their precision.
    **_each(
        Harmless(),
        """act_bits act_data_type act_dynamic act_group_size act_sym attention_input_activations
        static_attention_dtype static_attention_granularity static_kv_dtype
        static_kv_granularity""",
    ),
    **_each(_ROTATED, "rotation_config rotation_configs spinquant_config"),
    **_each(Refused("its scales are quantized too"), "super_bits super_group_size"),
    "fp8_dtype_flavor": Refused("its codes are not E4M3", ("float8_e4m3fn",)),
}

# GPTQModel writes GPTQ, AWQ and FP8, and transformers' AWQ config inherits from its GPTQ one.
_GPTQ_LAYER = {
    **_COMMON,
    **_AUTOROUND,
    **_each(
        Applied(),
        """bits w_bit wbits group_size q_group_size sym zero_point desc_act static_groups format
        checkpoint_format version backend is_marlin_format meta modules_in_block_to_quantize""",
    ),
    # Calibration.
    **_each(
        Harmless(),
        """method act_group_aware cache_block_outputs damp_auto_increment damp_percent fallback foem
        gptaq hessian model_file_base_name model_name_or_path model_seqlen
        module_name_preceding_first_block mse pad_token_id tokenizer true_sequential""",
    ),
    # Other loaders' kernels, and the rounding of activations.
    **_each(
        Harmless(),
        """activation disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
        modules_to_fuse use_cuda_fp16 use_exllama""",
    ),
    "adapter": _LOW_RANK,
    "data_type": Refused("its codes are not integers", ("int", "int_sym", "int_asym")),
    "pack_dtype": Refused("its codes are not packed in int32", ("int32",)),
    "rotation": _ROTATED,
}
# Both of GPTQModel's rotations leave the same Hadamard transform to be applied.
_ROTATION = {"rotation": _ROTATED._replace(allowed=("hadamard", "random"))}
_GPTQ = _GPTQ_LAYER | _ROTATION | {"dynamic": Section(_GPTQ_LAYER, many=True)}

# AutoRound's own format, whose layers are packed as GPTQ's or AWQ's are.
_AUTOROUND_FILE = {
    **_GPTQ_LAYER,
    "packing_format": Applied(),
    "extra_config": Section(_GPTQ_LAYER, many=True),
}

_BITSANDBYTES = {
    **_COMMON,
    **_each(Applied(), "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_quant_type"),
    # The tensors say these.
    **_each(Harmless(), "bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_skip_modules"),
    # How bitsandbytes computes. Inputs that are not rounded have no outliers to set apart.
    **_each(
        Harmless(),
        """bnb_4bit_compute_dtype llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        llm_int8_threshold""",
    ),
}

_FP8_LAYER = {
    **_GPTQ_LAYER,
    **_each(Applied(), "activation_scheme fmt weight_block_size weight_scale_semantics"),
    # The tensors' own dtypes and shapes say these.
    **_each(Harmless(), "data_type extra_config pack_dtype packing_format"),
    **_each(Harmless(), "expert_dtype scale_fmt weight_scale_method"),
}

_ROUNDING = Section(
    {
        **_each(Applied(), "num_bits type symmetric group_size strategy block_structure"),
        **_each(Applied(), "dynamic actorder"),
        **_each(Harmless(), "observer observer_kwargs scale_dtype zp_dtype"),
        **_each(Refused("its blocks are nested"), "sub_block_structure scale_block_structure"),
    }
)
_COMPRESSED_GROUP = {
    **_each(Applied(), "targets format"),
    **_each(_ROUNDING, "weights input_activations output_activations"),
}
_COMPRESSED_TENSORS = {
    **_COMMON,
    **_AUTOROUND,
    **_each(Applied(), "format sparsity_config"),
    **_each(Harmless(), "version global_compression_ratio quantization_status"),
    **_each(Harmless(), "total_num_heads total_num_kv_heads"),  # which vLLM adds
    "config_groups": Section(_COMPRESSED_GROUP, many=True),
    "kv_cache_scheme": _ROUNDING,
    "moe_sparsity_config": Refused("its layers have had experts removed"),
    "transform_config": Refused("its transforms would have to run beside its layers"),
}

_MODELOPT_LAYER = {
    **_each(Applied(), "quant_algo group_size"),
    # A layer that needs its `pre_quant_scale` has that entry.
    **_each(Harmless(), "pre_quant_scale effective_bits block_payload_bytes"),
    "has_zero_point": Refused("it has zero points"),
    "lora_rank": _LOW_RANK,
    "packing": Refused("its codes are in another library's blocks"),
}
_MODELOPT_FILE = {
    **_COMMON,
    **_MODELOPT_LAYER,
    **_each(
        Harmless(),
        """kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers
        kv_cache_schema_version kv_cache_scheme""",
    ),
    "config_groups": Harmless(),  # `quant_algo` again, in compressed-tensors' words
    "quantized_layers": Section(_MODELOPT_LAYER, many=True),
}

KEYS: dict[str, Mapping[str, Rule]] = {
    "gptq": _GPTQ,
    "awq": _GPTQ,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT_FILE | {"quantization": Section(_MODELOPT_FILE)},
    "fp8": _FP8_LAYER | _ROTATION | {"dynamic": Section(_FP8_LAYER, many=True)},
    "mxfp4": _COMMON,
    "auto-round": _AUTOROUND_FILE,
    "bitsandbytes": _BITSANDBYTES,
}


def _mapping(path: str, value: object) -> Config:
    if not isinstance(value, Mapping):
        raise gr.Unsupported(f"its config's {path} is {value!r}, not a mapping")
    return value


def _walk(
    config: Config, rules: Mapping[str, Rule], prefix: str = ""
) -> Iterator[tuple[str, Rule | None, Any]]:
    for key, value in config.items():
        rule, path = rules.get(key), f"{prefix}{key}"
        yield path, rule, value
        if isinstance(rule, Section) and value:
            sections = _mapping(path, value).values() if rule.many else [value]
            for section in filter(None, sections):
                yield from _walk(_mapping(path, section), rule.keys, f"{path}.")


def unknown_keys(method: str, config: Config) -> list[str]:
    """The keys that no known writer has. Raises `gr.Unsupported` if a section is malformed."""
    return sorted({path for path, rule, _ in _walk(config, KEYS[method]) if rule is None})


def refused_key(method: str, config: Config) -> str | None:
    """Why the checkpoint cannot be run, if one of its keys rules that out."""
    for path, rule, value in _walk(config, KEYS[method]):
        if isinstance(rule, Refused) and value and str(value).lower() not in rule.allowed:
            shown = f"{path}={value!r}" if isinstance(value, str | int) else f"a {path}"
            return f"its config has {shown}, so {rule.reason}"
    return None
