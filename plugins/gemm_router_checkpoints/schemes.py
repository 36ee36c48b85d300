"""Reads each writer's description of a layer's weight into one record."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gemm_router as gr
from gemm_router_checkpoints.keys import Config

WHOLE = 0
ROW, TENSOR, BLOCK = (1, WHOLE), (WHOLE, WHOLE), (128, 128)
UNSTATED = (-1, -1)


class Scheme(NamedTuple):
    """How one layer is stored. What the config leaves out is empty, `UNSTATED` or None."""

    reader: str  # the scheme's name in `QTensor.from_checkpoint`
    format: str = ""
    span: tuple[int, int] = UNSTATED  # the rows and columns that share a scale
    act_quant: str | None = None  # an adapter that rounds inputs fills in this and the next
    input_scale: bool = False
    symmetric: bool | None = None
    act_order: bool = False
    words: bool = False  # whether compressed-tensors packed the integers into int32
    borrows: bool = False  # whether GPTQ's zero points were lowered a whole word at a time
    divides: bool = False  # whether FP8's `weight_scale_inv` really is an inverse


def _first(config: Config, *synonyms: str) -> Any:
    return next((config[key] for key in synonyms if config.get(key) is not None), None)


def _group(size: object) -> tuple[int, int]:
    if size is None:
        return UNSTATED
    if type(size) is not int or not (size > 0 or size == -1):
        raise gr.Unsupported(f"its group size is {size!r}, not a positive integer or -1")
    return 1, max(size, WHOLE)


def _flag(config: Config, key: str) -> bool | None:
    value = config.get(key)
    gr.require(value in (None, True, False), f"its {key} is {value!r}, not true or false")
    return None if value is None else bool(value)


def _stored_as(config: Config, usual: str, *keys: str) -> str:
    """Writers give the format under several names, and readers differ in which they believe."""
    named = {str(config[key]).lower() for key in keys if config.get(key)}
    gr.require(len(named) < 2, f"its config names two formats, {' and '.join(sorted(named))}")
    return named.pop() if named else usual


def _integers(reader: str, config: Config, symmetric: bool | None) -> Scheme:
    bits = _first(config, "bits", "w_bit", "wbits")
    widths = (4,) if reader == "awq" else (4, 8)
    known = " or ".join(map(str, widths))
    gr.require(bits in (*widths, None), f"its weights have {bits!r} bits, not {known}")
    # GPTQModel's other ways to round a layer that saw too little data ignore `sym`.
    fallback = _meta(config).get("fallback")
    if isinstance(fallback, Mapping) and fallback.get("strategy", "rtn") != "rtn":
        symmetric = False
    span = _group(_first(config, "group_size", "q_group_size"))
    return Scheme(reader, "int8" if bits == 8 else "int4", span, symmetric=symmetric)


def _meta(config: Config) -> Config:
    meta = config.get("meta")
    return meta if isinstance(meta, Mapping) else {}


def _gptq(config: Config) -> Scheme:
    reader = _stored_as(config, "gptq", "checkpoint_format", "format")
    reader = "marlin" if config.get("is_marlin_format") else reader
    gr.require(reader in ("gptq", "gptq_v2"), f"it is stored as {reader!r}, not gptq or gptq_v2")
    writer = f"{_meta(config).get('quantizer')} {config.get('provider')}".lower()
    return _integers(reader, config, _flag(config, "sym"))._replace(
        act_order=bool(_flag(config, "desc_act")) and not config.get("static_groups"),
        borrows=reader == "gptq" and ("gptqmodel" in writer or "auto-round" in writer),
    )


def _awq(config: Config) -> Scheme:
    order = _stored_as(config, "gemm", "version", "format", "checkpoint_format")
    order = "llm-awq" if config.get("backend") == "llm-awq" else order
    gr.require(order == "gemm", f"it is stored in {order!r} order, not gemm")
    # transformers saves `sym: true` beside `zero_point: true`, so `sym` says nothing here.
    return _integers("awq", config, _flag(config, "zero_point") is False)


def _autoround(config: Config) -> Scheme:
    """The packing is named after the kernel that it was meant for, at first under `backend`."""
    packing = str(_first(config, "packing_format", "backend") or "auto_round:auto_gptq").lower()
    known = not any(other in packing for other in ("mlx", "llm_compressor", "fp8", "marlin"))
    gr.require(known, f"it is packed as {packing!r}")
    if "awq" in packing:
        return _integers("awq", config, None)
    lowered = "gptq" in packing and "gptqmodel" not in packing
    scheme = _integers("gptq" if lowered else "gptq_v2", config, _flag(config, "sym"))
    return scheme._replace(borrows=lowered)


def _bitsandbytes(config: Config) -> Scheme:
    if _first(config, "load_in_8bit", "_load_in_8bit"):
        return Scheme("bitsandbytes", "int8")
    name = config.get("bnb_4bit_quant_type", "")
    gr.require(name in ("nf4", "fp4", ""), f"its bnb_4bit_quant_type is {name!r}, not nf4 or fp4")
    return Scheme("bitsandbytes", name)


def _fp8(config: Config) -> Scheme:
    codes = str(_first(config, "fmt", "format") or "e4m3").lower()
    gr.require(codes in ("e4m3", "float8_e4m3fn"), f"its codes are {codes}, not e4m3")
    block, meaning = config.get("weight_block_size"), config.get("weight_scale_semantics")
    gr.require(block in (None, BLOCK, list(BLOCK)), f"its blocks are {block!r}, not {list(BLOCK)}")
    gr.require(meaning in (None, "inverse"), f"its weight_scale_semantics is {meaning!r}")
    if block is None:  # one scale, one for each row, or MX
        return Scheme("fp8", divides=meaning is not None)
    return Scheme("fp8", "fp8", BLOCK, divides=meaning is not None)


_NVFP4, _MXFP4 = ("nvfp4", (1, 16)), ("mxfp4", (1, 32))
_MODELOPT = {
    "FP8": ("fp8", TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", ROW),
    "FP8_PB_WO": ("fp8", BLOCK),
    "MXFP8": ("mxfp8", (1, 32)),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), _NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _MXFP4),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), ("int8", ROW)),
    "W4A16_AWQ": ("int4", UNSTATED),
}


def _modelopt(config: Config) -> Scheme:
    if config.get("quant_algo") in (None, "MIXED_PRECISION"):
        return Scheme("modelopt")
    algorithm, size = str(config["quant_algo"]).upper(), config.get("group_size")
    gr.require(algorithm in _MODELOPT, f"{algorithm} is not one of {', '.join(_MODELOPT)}")
    name, span = _MODELOPT[algorithm]
    if span == UNSTATED:
        span = _group(size)
    elif span[1] != WHOLE:
        gr.require(size in (None, span[1]), f"its group size is {size!r}, not {span[1]}")
    return Scheme("modelopt", name, span)


def told(arguments: Config) -> str:
    """compressed-tensors' description of a rounding, for a message."""
    keys = ("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic")
    return ", ".join(f"{key}={arguments[key]!r}" for key in keys if arguments.get(key) is not None)


def rounding(arguments: Config) -> tuple[str, str, int | None]:
    """The type, strategy and group size in that description, with its defaults applied."""
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = arguments.get("strategy") or implied
    kind = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    return kind, strategy, size if strategy in ("group", "tensor_group") else None


def _compressed_weights(weights: Config) -> tuple[str, tuple[int, int]]:
    match rounding(weights):
        case "int4" | "int8" as kind, "group", size:
            return kind, _group(size)
        case "int4" | "int8" | "float8" as kind, "channel" | "tensor" as strategy, _:
            return kind.replace("float", "fp"), ROW if strategy == "channel" else TENSOR
        case "float8", "block", _ if weights.get("block_structure") in (
            BLOCK,
            list(BLOCK),
            "128x128",
        ):
            return "fp8", BLOCK
        case "float8", "group", 128:
            return "fp8", (1, 128)
        case "float8" | "float4" as kind, "group", 32:
            return kind.replace("float", "mxfp"), (1, 32)
        case "float4", "tensor_group", 16:
            return _NVFP4
    raise gr.Unsupported(f"no format has its weights ({told(weights)})")


def _compressed_tensors(group: Config) -> Scheme:
    weights = group.get("weights")
    if not weights:
        return Scheme("compressed-tensors")
    name, span = _compressed_weights(weights)
    symmetric = _flag(weights, "symmetric") is not False
    words = group.get("format") == "pack-quantized"
    gr.require(name == "int4" or words or symmetric, f"it has zero points, and {name} has none")
    return Scheme(
        "compressed-tensors",
        name,
        span,
        symmetric=symmetric,
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
        words=words,
    )


# Each takes the settings that hold for one layer, and raises `gr.Unsupported` if they rule it out.
READERS: dict[str, Callable[[Config], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": lambda _: Scheme("mxfp4", *_MXFP4),
    "auto-round": _autoround,
    "bitsandbytes": _bitsandbytes,
}
