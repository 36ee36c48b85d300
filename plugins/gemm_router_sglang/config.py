"""The quantization config through which SGLang asks for each layer's method."""

from typing import Any, Self

import torch
from sglang.srt.layers import parameter
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_exec, get_schedule

import gemm_router as gr
from gemm_router_checkpoints.config import warn_of_unknown
from gemm_router_checkpoints.schemes import BLOCK
from gemm_router_serving import NAME
from gemm_router_serving.checkpoint import Checkpoint
from gemm_router_serving.engine import Engine
from gemm_router_serving.quantizing import requested
from gemm_router_serving.source import Source
from gemm_router_sglang import files, stock
from gemm_router_sglang.experts import RoutedExpertsMethod
from gemm_router_sglang.linear import RoutedDenseMethod, RoutedHeadMethod, RoutedQuantizedMethod

_SEQUENCES = 4096  # the most that SGLang runs at once, unless it is told another number


def _this_engine(dummy: bool) -> Engine:
    schedule = get_schedule()
    chunk = schedule.chunked_prefill_size or 0
    tokens = chunk if chunk > 0 else schedule.max_prefill_tokens
    sequences = schedule.max_running_requests or min(tokens, _SEQUENCES)
    return Engine(
        name="SGLang",
        log=stock.log,
        parameters=parameter,
        tokens=max(tokens, sequences),
        sequences=sequences,
        dummy=dummy,
        invariant=get_exec().deterministic.enable_deterministic_inference,
    )


def _require_no_offloading() -> None:
    offload = get_exec().offload
    offloads = offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
    gr.require(not offloads, "a packed weight cannot be offloaded")


def _linear_method(source: Source) -> Any:
    if not source.is_dense:
        _require_no_offloading()
        gr.require(
            not source.name.endswith("kv_b_proj") or source.checkpoint.method == "fp8",
            "SGLang's attention reads that weight itself",
        )
        return RoutedQuantizedMethod(source)
    if reason := stock.keeps_dense():
        source.engine.keeps(source.name, reason)
        return UnquantizedLinearMethod()
    return RoutedDenseMethod(source)


def _experts_method(source: Source, layer: torch.nn.Module) -> Any:
    with source.leaving_dense():
        if source.is_dense and (reason := stock.keeps_dense()):
            raise gr.Unsupported(reason)
        _require_no_offloading()
        return RoutedExpertsMethod(source, layer)
    return None


class RouterConfig(QuantizationConfig):  # type: ignore[misc]
    """Stands in for the checkpoint's own `quantization_config`, or for the lack of one."""

    wants_float32_logits = False  # which SGLang gives only from its own head

    def __init__(self, config: dict[str, Any], dummy: bool = False) -> None:
        super().__init__()
        self.checkpoint, self._quantizer = Checkpoint(config), requested(bool(config))
        self._dummy = dummy
        self._engine: Engine | None = None
        warn_of_unknown(self.checkpoint.method, self.checkpoint.quantization.unknown)
        if self.checkpoint.method == "fp8" and config.get("weight_block_size"):
            self.weight_block_size = list(BLOCK)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    def get_name(self) -> str:
        """gpt-oss loads its quantized experts only under that one name."""
        return "mxfp4" if self.checkpoint.method == "mxfp4" else NAME

    def is_static_cfg(self) -> bool:
        """Under that name, SGLang asks whether the weights are stored quantized."""
        return True

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # each worker's own probe decides what runs there

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False  # it may have another scheme than the rest

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self.checkpoint.rename(hf_to_sglang_mapper.apply_list)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """The layer's method, or None to leave it to SGLang."""
        checkpoint = self.checkpoint
        if isinstance(layer, RadixAttention):
            scaled = checkpoint.method in ("fp8", "modelopt")
            scaled |= bool(checkpoint.config.get("kv_cache_scheme"))
            return BaseKVCacheMethod(self) if scaled else None
        engine = self._engine = self._engine or _this_engine(self._dummy)
        source = Source(engine, checkpoint, prefix, quantizer=self._quantizer)
        with source.refusing():
            if isinstance(layer, FusedMoE):
                return _experts_method(source.as_experts(), layer)
            if isinstance(layer, VocabParallelEmbedding):
                source = source._replace(quantizer=None, is_head=True)
                if not checkpoint.is_quantized_on_disk(prefix):
                    kept = stock.keeps_dense() or self.wants_float32_logits
                    kept = kept or get_exec().features.enable_fp32_lm_head
                    return None if kept else RoutedHeadMethod(source)
                gr.require(isinstance(layer, ParallelLMHead), "embeddings must be dense")
            elif not isinstance(layer, LinearBase):
                return None
            return _linear_method(source.as_linear(self.packed_modules_mapping))


def config_for(
    model_config: Any, load_config: Any, packed_modules_mapping: Any, remap_prefix: Any = None
) -> RouterConfig:
    """It has the arguments of SGLang's `get_quant_config`."""
    values = files.quantization_config(model_config)
    config = RouterConfig(values, dummy=load_config.load_format == "dummy")
    config.packed_modules_mapping = packed_modules_mapping
    config.wants_float32_logits = any(
        getattr(model_config.hf_text_config, f"enable_lm_head_{what}", False)
        for what in ("fp32", "output_fp32")
    )
    if values:  # a config seldom lists every dense layer
        config.checkpoint.note(files.headers(model_config, load_config))
    return config
