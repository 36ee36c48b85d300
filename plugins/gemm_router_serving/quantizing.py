"""The setting that quantizes a dense checkpoint while it loads."""

import os
from typing import Any, NamedTuple

import torch

import gemm_router as gr
from gemm_router_serving import QUANTIZE


class Quantizer(NamedTuple):
    """`gr.quantize`'s arguments, and how the layers round their inputs."""

    format: str
    options: dict[str, Any]
    act_quant: str | None

    def __call__(self, weight: torch.Tensor) -> gr.QTensor:
        return gr.quantize(weight, self.format, **self.options)


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.removeprefix("-").isdecimal() else text


def requested(is_quantized: bool) -> Quantizer | None:
    """What the variable asks for, as in `int4,group_size=64,act_quant=int8`."""
    if not (text := os.environ.get(QUANTIZE, "").strip()):
        return None
    format, *pairs = (word.strip() for word in text.split(","))
    try:
        gr.require(not is_quantized, "this checkpoint is quantized already")
        gr.require(all("=" in pair for pair in pairs), "it is not FORMAT,option=value,...")
        options = {name: _value(value) for name, _, value in (p.partition("=") for p in pairs)}
        act_quant = options.pop("act_quant", None)
        quantizer = Quantizer(format, options, act_quant)
        # A mistake should show before the model is read.
        sample = torch.zeros(1, 256, dtype=torch.float32, device="meta")
        gr.pack(quantizer(sample), act_quant=act_quant)
    except (gr.Unsupported, gr.InvalidRequest) as error:
        raise gr.InvalidRequest(f"{QUANTIZE}={text!r}: {error}") from None
    return quantizer
