"""How a checkpoint's makers meant the inputs of its layers to be rounded."""

from typing import NamedTuple

import gemm_router as gr
from gemm_router_checkpoints.keys import Config
from gemm_router_checkpoints.schemes import rounding, told


class Inputs(NamedTuple):
    """The `act_quant` that rounds them so, and whether a static scale is stored for it."""

    act_quant: str | None = None
    static: bool = False


_MODELOPT = {
    "FP8": Inputs("fp8", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Inputs("fp8"),
    "FP8_PB_WO": Inputs("fp8_block"),
    "MXFP8": Inputs("mxfp8"),
    "MXFP4": Inputs("mxfp4"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), Inputs("nvfp4", static=True)),
    **dict.fromkeys(("W8A16", "W4A16_AWQ", "W4A16_NVFP4", "W4A16_MXFP4"), Inputs()),
}


def _unmatched(how: object) -> gr.Unsupported:
    return gr.Unsupported(f"no act_quant rounds its inputs that way ({how})")


def _fp8(config: Config) -> Inputs:
    scheme = str(config.get("activation_scheme", "dynamic")).lower()
    gr.require(scheme in ("static", "dynamic"), f"its activation_scheme is {scheme!r}")
    if config.get("weight_block_size") is None:
        return Inputs("fp8", scheme == "static")
    gr.require(scheme == "dynamic", "it has both blocks and a static input scale")
    return Inputs("fp8_block")


def _compressed_tensors(inputs: Config) -> Inputs:
    match *rounding(inputs), inputs.get("dynamic", False), inputs.get("symmetric", True):
        case "int8" | "float8" as kind, "token" | "tensor", _, True, True:
            return Inputs(kind.replace("float", "fp"))
        case "float8", "tensor", _, False, True:
            return Inputs("fp8", static=True)
        case "float8", "group", 128, True, True:
            return Inputs("fp8_block")
        case "float8" | "float4" as kind, "group", 32, True, True:
            return Inputs(kind.replace("float", "mxfp"))
        case "float4", "tensor_group", 16, "local", True:
            return Inputs("nvfp4", static=True)
    raise _unmatched(told(inputs))


def inputs_of(method: str, settings: Config, format: str) -> Inputs:
    """For a layer whose weight has this format. Raises `gr.Unsupported` if no mode fits."""
    found = Inputs()
    if method == "fp8":
        found = _fp8(settings)
    elif method == "modelopt":
        if (algorithm := str(settings.get("quant_algo")).upper()) not in _MODELOPT:
            raise _unmatched(algorithm)
        found = _MODELOPT[algorithm]
    elif method == "compressed-tensors":
        gr.require(not settings.get("output_activations"), "its output is quantized")
        if inputs := settings.get("input_activations"):
            found = _compressed_tensors(inputs)
    elif settings.get("activation") or settings.get("act_bits") not in (None, 16, 32):
        raise _unmatched(settings.get("activation") or f"act_bits={settings['act_bits']!r}")
    gr.require(
        not found.static or (format == "nvfp4") == (found.act_quant == "nvfp4"),
        f"its {format} weights have a static scale for {found.act_quant} inputs",
    )
    return found
