"""The quantization config through which vLLM asks for each layer's method.

Every vLLM process imports this file, so the rest is imported only once the option is on.
"""

from typing import Any, Self

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from gemm_router_serving import NAME
from gemm_router_vllm.versions import require_vllm


def _as_written(config: dict[str, Any]) -> dict[str, Any]:
    """vLLM renames gpt-oss's method."""
    renamed = config.get("quant_method") == "gpt_oss_mxfp4"
    return config | {"quant_method": "mxfp4"} if renamed else config


class RouterConfig(QuantizationConfig):  # type: ignore[misc]
    """Stands in for the checkpoint's own `quantization_config`, or for the lack of one."""

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        require_vllm(vllm.__version__)
        from gemm_router_checkpoints.config import warn_of_unknown
        from gemm_router_serving.checkpoint import Checkpoint
        from gemm_router_serving.quantizing import requested

        super().__init__()
        self.checkpoint = Checkpoint(_as_written(config or {}))
        self.quantizer = requested(is_quantized=bool(config))
        self.engine: Any = None  # each worker describes its own
        warn_of_unknown(self.checkpoint.method, self.checkpoint.quantization.unknown)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Only when the user asks. On a GPU the answer may be one of vLLM's own methods."""
        if user_quant != NAME:
            return None
        require_vllm(vllm.__version__)
        from gemm_router_vllm.stock import quantization_for

        return quantization_for(_as_written(hf_quant_cfg), hf_config)

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # each worker's own probe decides what runs there

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @property
    def kv_cache_scheme(self) -> Any:
        """vLLM's attention reads this of a compressed-tensors checkpoint."""
        checkpoint = self.checkpoint
        compressed = checkpoint.method == "compressed-tensors"
        return checkpoint.config.get("kv_cache_scheme") if compressed else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Read the tensors' headers, since a config seldom lists every dense layer."""
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        if self.checkpoint.config:
            self.checkpoint.note(get_safetensors_params_metadata(model_name, revision=revision))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint.rename(hf_to_vllm_mapper.apply_list)

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM's own drops every `g_idx`, without which act-order weights are wrong."""
        from vllm.model_executor.models.utils import WeightsMapper

        if self.checkpoint.loads_g_idx:
            return WeightsMapper()
        return super().get_checkpoint_weight_mapper()

    def get_cache_scale_mapper(self) -> Any:
        if self.checkpoint.method == "fp8":
            from vllm.model_executor.layers.quantization.fp8 import Fp8Config

            return Fp8Config.get_cache_scale_mapper()
        return super().get_cache_scale_mapper()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from gemm_router_vllm.methods import method_for

        return method_for(self, layer, prefix)
