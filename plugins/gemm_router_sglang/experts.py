"""SGLang's method for a layer of experts. SGLang chooses them, and sums the ranks."""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_lora
from sglang.srt.utils import is_cpu, is_cuda

import gemm_router as gr
from gemm_router_serving.experts import Experts, Shape
from gemm_router_serving.packed import Activation
from gemm_router_serving.source import Source


def activation_of(config: Any) -> Activation:
    """The one that a `MoeRunnerConfig` describes."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    match name, config.is_gated, alpha is not None, limit is not None:
        case "silu", True, False, False if config.swiglu_limit is None:
            return gr.SwiGLU()
        case "silu", True, False, False:
            return gr.ClampedSwiGLU(alpha=1, limit=config.swiglu_limit, offset=0)
        case "silu", True, True, True if config.gemm1_beta in (None, 1):
            layout = "interleaved" if config.gate_up_interleaved else "halves"
            return gr.ClampedSwiGLU(alpha=alpha, limit=limit, layout=layout)
        case "gelu" | "gelu_tanh", True, False, False:
            return gr.GeGLU("tanh" if name == "gelu_tanh" else "none")
        case "situ", True, _, True:
            return gr.SituGLU(4 if alpha is None else alpha, limit)
        case "silu" | "gelu" | "relu2", False, False, False:
            return str(name)
    raise gr.Unsupported(f"the router lacks its activation, {name} with {alpha=} and {limit=}")


class RoutedExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Its constructor raises `gr.Unsupported` for a layer that only SGLang's kernels can run."""

    experts: Experts

    def __init__(self, source: Source, layer: Any) -> None:
        config, lora = layer.moe_runner_config, get_lora()
        self._source, self._activation = source, activation_of(config)
        gr.require(get_moe_a2a_backend().is_none(), "--moe-a2a-backend needs SGLang's kernels")
        gr.require(not get_exec().moe.enable_eplb, "--enable-eplb would move packed experts")
        gr.require(not (lora.enable_lora or lora.lora_paths), "LoRA needs SGLang's kernels here")
        gr.require(not (config.no_combine or config.no_combine_rows), "its model sums the experts")
        # On a CPU the models apply this factor, and with CUDA they leave it to the experts.
        self._factor = 1.0 if is_cpu() else config.routed_scaling_factor or 1.0
        gr.require(
            self._factor == 1 or is_cuda(),
            "who applies routed_scaling_factor varies on this device",
        )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = Shape(
            experts=num_experts,
            hidden=hidden_size,
            inner=attributes["moe_intermediate_size"],
            top_k=layer.top_k or 1,
            dtype=params_dtype,
            activation=self._activation,
            rank=layer.moe_tp_rank,
            ranks=layer.moe_tp_size,
            bias="weight_bias" if attributes["with_bias"] else None,
            weighs_input=layer.moe_runner_config.apply_router_weight_on_input,
        )
        self.experts = Experts(self._source, shape, layer._weight_loader_expert_ids)
        self._dense_loader = attributes["weight_loader"]
        self.experts.add_parameters(layer, self._dense_loader)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """There is none: a runner is one of SGLang's own kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.pack(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.experts.unpack(layer, self._dense_loader)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        scores, ids = dispatch_output.topk_output.topk_weights, dispatch_output.topk_output.topk_ids
        scores = scores if self._factor == 1 else scores * self._factor
        return StandardCombineInput(self.experts(layer, dispatch_output.hidden_states, ids, scores))
