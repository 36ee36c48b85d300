"""The schemes that the plugins serve, each with the rounding of its inputs."""

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig
from gemm_router_checkpoints.inputs import inputs_of
from gemm_router_checkpoints.keys import Config
from gemm_router_checkpoints.schemes import BLOCK, READERS, TENSOR, UNSTATED, Scheme

_METHODS = ("gptq", "awq", "compressed-tensors", "modelopt", "fp8", "mxfp4")
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")


def _compressed_tensors(scheme: Scheme, group: Config) -> Scheme:
    storage = str(group["format"])
    gr.require(storage.endswith("-quantized"), f"it is stored as {storage!r}")
    name = scheme.format
    if name == "int4" and not scheme.words:
        name = "int8"  # a byte holds each code
    gr.require(name == "int4" or scheme.symmetric, f"it has zero points, and {name} has none")
    gr.require(
        scheme.words or not scheme.act_order, f"it has act-order and is stored as {storage!r}"
    )
    return scheme._replace(format=name)


def require_served(config: QuantizationConfig) -> None:
    """Refuse a whole checkpoint, which the transformers adapter may be able to read."""
    method, known = config.method, ", ".join(_METHODS)
    gr.require(method in _METHODS, f"the schemes that it reads are {known}")
    if config.obstacle:
        raise gr.Unsupported(config.obstacle)
    gr.require(
        not config.rotated,
        f"its config has rotation={config.values.get('rotation')!r}, so its layers' inputs would "
        "have to be rotated",
    )


def served(method: str, settings: Config, has_input_scale: bool) -> Scheme:
    """A layer's scheme, with nothing unstated: memory is set aside before any tensor is read."""
    scheme = READERS[method](settings)
    if method == "gptq":
        gr.require(scheme.format == "int4", "its weights have 8 bits, not 4")
    elif method == "fp8" and scheme.span != BLOCK:
        gr.require(not scheme.divides, "its scales are inverses, which are read only for blocks")
        scheme = Scheme("fp8", "fp8", TENSOR)
    elif method == "modelopt":
        algorithm = str(settings.get("quant_algo")).upper()
        gr.require(algorithm in _MODELOPT, f"{algorithm} is not one of {', '.join(_MODELOPT)}")
    elif method == "compressed-tensors":
        scheme = _compressed_tensors(scheme, settings)
    gr.require(scheme.span != UNSTATED, "its config gives no group size")
    if method in ("gptq", "awq"):
        return scheme
    act_quant, static = inputs_of(method, settings, scheme.format)
    # Some weight-only exports carry an input scale, which must be loaded though it is not used.
    unused = method == "modelopt" and not act_quant and has_input_scale
    return scheme._replace(act_quant=act_quant, input_scale=static or unused)
