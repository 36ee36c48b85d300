"""What a layer's method knows of the engine that runs it, and which layers the engine keeps."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any

import torch

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig

CURE = "To route them anyway, name backends in GEMM_ROUTER_BACKENDS"


def asks_for_the_router(engine_is_invariant: bool = False) -> bool:
    """Whether the user's settings call for the router's own kernels, whatever the engine has."""
    with gr.settings() as settings:
        return bool(settings.backends or (settings.batch_invariant and not engine_is_invariant))


def has_amx() -> bool:
    """Both engines have dense kernels for those matrix units, which nobody has raced ours with."""
    return "amx_bf16" in gr.probe("cpu").features


def is_misread_by_engines(config: QuantizationConfig) -> bool:
    """Their readers of these three schemes skip keys that they do not know, such as `rotation`."""
    inverse = config.values.get("weight_scale_semantics")
    odd = config.obstacle or config.rotated or inverse
    return config.method in ("gptq", "awq", "fp8") and bool(odd)


@dataclass
class Engine:
    """One worker's engine, as it loads one model."""

    name: str
    log: logging.Logger
    parameters: Any  # its module of parameter classes, which SGLang took from vLLM
    tokens: int  # the most in one step
    sequences: int
    dummy: bool  # whether it starts with made-up weights
    invariant: bool  # whether results must not depend on the batch
    warmed: set[object] = field(default_factory=set)
    _said: set[str] = field(default_factory=set)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.log.info(text)

    def start(self, device: torch.device) -> None:
        """Probe once this worker has chosen its device, and before anything is captured."""
        if self.invariant:
            gr.configure(batch_invariant=True)
        self._say(f"Routing layers on {gr.probe(device)}")

    def routes(self, layer: str, weight: torch.Tensor | gr.QTensor) -> None:
        """Log it, in one line for the same layer of every block."""
        how = "dense, unpacked"
        if isinstance(weight, gr.QTensor):
            how = f"{weight.format} in layout {weight.layout.name}"
        self._say(f"Routing {_in_any_block(layer)}: {how}")

    def keeps(self, layer: str, reason: str) -> None:
        """Log that the layer stays with the engine."""
        self._say(f"Leaving {_in_any_block(layer)} to {self.name}: {reason}")


def _in_any_block(layer: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", layer)
