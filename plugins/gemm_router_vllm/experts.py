"""vLLM's method for a layer of experts. vLLM chooses them, adds shared ones and sums the ranks."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import gemm_router as gr
from gemm_router_serving.experts import Experts, Shape, inner_size
from gemm_router_serving.packed import Activation
from gemm_router_serving.source import Source


def activation_of(moe: Any) -> Activation:
    """The one that a `FusedMoEConfig` describes."""
    name, limit = moe.activation.value, moe.swiglu_limit
    match name:
        case "silu" if limit is None:
            return gr.SwiGLU()
        case "silu":
            return gr.ClampedSwiGLU(alpha=1, limit=limit, offset=0)
        case "gelu" | "gelu_tanh":
            return gr.GeGLU("tanh" if name == "gelu_tanh" else "none")
        case "swigluoai":
            return gr.ClampedSwiGLU(layout="interleaved")
        case "swigluoai_uninterleave" if limit is not None:
            alpha = 1 if moe.swiglu_alpha is None else moe.swiglu_alpha
            return gr.ClampedSwiGLU(alpha=alpha, limit=limit, offset=moe.swiglu_beta or 0)
        case "situ" if (moe.activation_situ_linear_beta or 0) > 0:
            return gr.SituGLU(moe.activation_situ_beta, moe.activation_situ_linear_beta)
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul" if limit is None:
            return str(name.removesuffix("_no_mul"))
    raise gr.Unsupported(f"the router lacks its activation, {name}")


def _takes_lora(layer: Any) -> bool:
    """In vLLM 0.35, the layer's flag is set even if the target modules leave it out."""
    return bool(layer.moe_config.is_lora_enabled) and is_in_target_modules(
        layer.layer_name, get_current_vllm_config().lora_config.target_modules
    )


class RoutedExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Its constructor raises `gr.Unsupported` for a layer that only vLLM's kernels can run."""

    experts: Experts
    packs_for_the_router = True

    def __init__(self, source: Source, layer: Any) -> None:
        moe = layer.moe_config
        super().__init__(moe)
        self._source, self._activation, parallel = (
            source,
            activation_of(moe),
            moe.moe_parallel_config,
        )
        gr.require(
            not _takes_lora(layer),
            "LoRA on experts needs vLLM's kernels; leave them out with --lora-target-modules",
        )
        gr.require(not parallel.enable_eplb, "--enable-eplb would move packed experts")
        gr.require(
            not parallel.use_all2all_kernels
            or parallel.all2all_backend == "allgather_reducescatter",
            f"--all2all-backend {parallel.all2all_backend} needs vLLM's kernels",
        )
        gr.require(
            not getattr(moe, "require_partial_expert_execution", False),
            "it substitutes constants for some experts",
        )
        gr.require(
            getattr(moe, "qat_activation_key", None) is None,
            "its model asks for its own rounding of the experts' inputs",
        )

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, inner_size(self._source, self.moe.intermediate_size, self.moe.tp_size)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        moe, to_local = self.moe, layer.expert_map_manager.map_global_to_local
        shape = Shape(
            experts=num_experts,
            hidden=hidden_size,
            inner=moe.intermediate_size,
            top_k=moe.experts_per_token,
            dtype=params_dtype,
            activation=self._activation,
            rank=moe.tp_rank,
            ranks=moe.tp_size,
            bias="bias" if moe.has_bias else None,
            weighs_input=layer.apply_router_weight_on_input,
        )

        def local(_: torch.Tensor, expert: int) -> list[int]:
            return [place] if (place := to_local(expert)) >= 0 else []

        self.experts = Experts(self._source, shape, local)
        self.experts.add_parameters(layer, attributes["weight_loader"])

    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.pack(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """There is none: it describes the weights to vLLM's own kernels."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        places = layer.expert_map  # under expert parallelism, -1 for those on other ranks
        return self.experts(
            layer, x, topk_ids if places is None else places[topk_ids], topk_weights
        )
