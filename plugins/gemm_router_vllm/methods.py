"""Chooses each layer's method, in the workers."""

from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

import gemm_router as gr
from gemm_router_serving.engine import Engine
from gemm_router_serving.source import Source
from gemm_router_vllm import stock
from gemm_router_vllm.experts import RoutedExpertsMethod
from gemm_router_vllm.linear import RoutedDenseMethod, RoutedHeadMethod, RoutedQuantizedMethod
from gemm_router_vllm.loaders import reload_packed_layers_one_by_one, track_loaded_weights


def _this_engine() -> Engine:
    config = get_current_vllm_config()
    return Engine(
        name="vLLM",
        log=stock.log,
        parameters=parameter,
        tokens=config.scheduler_config.max_num_batched_tokens,
        sequences=config.scheduler_config.max_num_seqs,
        dummy=config.load_config.load_format == "dummy",
        invariant=envs.VLLM_BATCH_INVARIANT,
    )


def _require_no_offloading() -> None:
    offload = get_current_vllm_config().offload_config
    offloads = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    gr.require(not offloads, "a packed weight cannot be offloaded")


def _cache_method(config: Any) -> Any:
    """vLLM's own method for the KV cache's scales."""
    if config.kv_cache_scheme:
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        stock = compressed_tensors.CompressedTensorsConfig.from_config(
            config.checkpoint.config | {"config_groups": {}}
        )
        return compressed_tensors.CompressedTensorsKVCacheMethod(stock)
    return BaseKVCacheMethod(config) if config.checkpoint.method in ("fp8", "modelopt") else None


def _linear_method(source: Source) -> Any:
    if not source.is_dense:
        _require_no_offloading()
        return RoutedQuantizedMethod(source)
    if reason := stock.keeps_dense():
        source.engine.keeps(source.name, reason)
        return UnquantizedLinearMethod()
    return RoutedDenseMethod(source)


def _experts_method(source: Source, layer: nn.Module) -> Any:
    with source.leaving_dense():
        if source.is_dense and (reason := stock.keeps_dense_experts()):
            raise gr.Unsupported(reason)
        _require_no_offloading()
        return RoutedExpertsMethod(source, layer)
    return None


def method_for(config: Any, layer: nn.Module, name: str) -> Any:
    """The layer's method, or None to leave it to vLLM."""
    checkpoint = config.checkpoint
    track_loaded_weights()
    reload_packed_layers_one_by_one()
    if isinstance(layer, Attention):
        return _cache_method(config)
    if isinstance(layer, MLAAttention) and checkpoint.method == "modelopt":
        return BaseKVCacheMethod(config)
    if type(layer) is VocabParallelEmbedding and not name:  # many models give it none
        name = checkpoint.full_name("embed_tokens")
    config.engine = config.engine or _this_engine()
    source = Source(config.engine, checkpoint, name, quantizer=config.quantizer)
    with source.refusing():
        if isinstance(layer, RoutedExperts):
            return _experts_method(source.as_experts(), layer)
        if isinstance(layer, VocabParallelEmbedding):
            source = source._replace(name=name or "embeddings", quantizer=None, is_head=True)
            if not checkpoint.is_quantized_on_disk(name):
                # Some models multiply by the embeddings themselves.
                return None if stock.keeps_dense() else RoutedHeadMethod(source)
            gr.require(isinstance(layer, ParallelLMHead), "embeddings must be dense")
        elif not isinstance(layer, LinearBase):
            return None
        return _linear_method(source.as_linear(config.packed_modules_mapping))
