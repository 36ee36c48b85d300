"""`--model`: a model's distinct layers, as requests.

The core knows no framework. An entry point in the group `gemm_router_models` reads the model. It is
called as `read(name, quantize, tp, ep)`, and gives a `ModelLayer`'s fields for each layer in turn.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import torch

from gemm_router.cli.options import WEIGHT_FORMATS, Layer
from gemm_router.cli.request import Request, one_of, read_rows, split_sizes
from gemm_router.device import Device
from gemm_router.errors import InvalidRequest, Unsupported, summary
from gemm_router.spec.activations import Activation
from gemm_router.spec.formats import DENSE, DENSE_NAMES

_GROUP = "gemm_router_models"
_DECODE_AND_PREFILL = ("1", "512")


class ModelLayer(NamedTuple):
    """One rank's part of a layer."""

    name: str
    n: int
    k: int
    dtype: torch.dtype
    format: str | None = None  # None for a dense weight
    options: Mapping[str, Any] = {}  # for `gr.quantize`
    act_order: bool = False
    activation: Activation = None
    bias: bool = False
    plain: bool = False  # whether it stays unpacked
    experts: int | None = None
    rows: float = 1  # of x, for each token
    summed: bool = False  # whether it is the second product of `gr.moe`


class Row(NamedTuple):
    """The layers that pose one product. `layers` is how many there are."""

    name: str
    layers: int
    plain: bool
    request: Request

    def fields(self) -> dict[str, Any]:
        """What every command's JSON says of it."""
        sizes = {name: getattr(self.request, name) for name in ("m", "n", "k", "experts", "format")}
        return {"name": self.name, "count": self.layers} | sizes

    def cells(self) -> tuple[str, ...]:
        """Those under `HEADERS`."""
        one = self.request
        shape = "×".join(str(size) for size in (one.experts, one.n, one.k) if size)
        return self.name, shape, str(self.layers), one.format


HEADERS = ("Layer", "Shape", "Count", "Format")


class Model(NamedTuple):
    """The options that name a model."""

    name: str
    tp: int
    ep: int

    def __str__(self) -> str:
        ranks = [f"{kind} {size}" for kind, size in (("TP", self.tp), ("EP", self.ep)) if size > 1]
        return f"{self.name} (one rank of {' and '.join(ranks)})" if ranks else self.name


def named(name: str | None, tp: int | None, ep: int | None) -> Model | None:
    """The model that the options name, if any."""
    if name is None and (tp or ep):
        raise InvalidRequest(f"{'--tp' if tp else '--ep'} needs --model")
    return None if name is None else Model(name, tp or 1, ep or 1)


def _read(model: Model, quantize: str | None) -> list[ModelLayer]:
    """By the first reader that is installed and knows it."""
    faults: list[Exception] = []
    for point in sorted(entry_points(group=_GROUP), key=lambda point: point.name):
        try:
            read = point.load()
        except ImportError as error:
            cure = f"install gemm-router's {point.name} extra"
            faults.append(Unsupported(f"--model cannot load its reader ({summary(error)}); {cure}"))
            continue
        try:
            return [ModelLayer(**one) for one in read(model.name, quantize, model.tp, model.ep)]
        except InvalidRequest as error:
            faults.insert(0, error)
    raise faults[0] if faults else Unsupported("--model has no reader; reinstall gemm-router")


def _request(
    one: ModelLayer, tokens: int, given: Layer, backends: list[str] | None, device: Device
) -> Request:
    dtype = given.dtype or DENSE_NAMES[one.dtype]
    own = Layer(format=one.format, dtype=dtype, bias=one.bias)
    if one.format:
        own = replace(own, group_size=given.group_size, act_quant=given.act_quant)
    sizes = (math.ceil(tokens * one.rows), one.n, one.k)
    request = Request.read([str(size) for size in sizes], own, backends, device)
    request.experts, request.act_order, request.row_scale = one.experts, one.act_order, one.summed
    request.quantize_options |= one.options
    request.options["activation"] = one.activation
    if one.summed and device.type == "cpu":  # as in `gr.moe`
        request.options["out_dtype"] = torch.float32
    return request


def tables(
    model: Model,
    arguments: Sequence[str] | None,
    given: Layer,
    backends: list[str] | None,
    device: Device,
) -> dict[int, list[Row]]:
    """The distinct layers, for each number of tokens among the arguments."""
    for option in ("activation", "bias", "experts"):
        if getattr(given, option):
            raise InvalidRequest(f"--{option} has no use: the model says that of each layer")
    tokens = [m for one in split_sizes(arguments or _DECODE_AND_PREFILL) for m in read_rows(one)]
    quantize = given.format and one_of("format", given.format, WEIGHT_FORMATS)
    if quantize in DENSE:
        Request.read(["1"] * 3, given, backends, device)  # refuses a dtype that differs
        given, quantize = replace(given, dtype=quantize), None
    if given.group_size is not None and not quantize:
        raise InvalidRequest("--group-size needs a quantized --format")
    layers = _read(model, quantize)
    if given.act_quant and not any(one.format for one in layers):
        raise InvalidRequest("--act-quant needs a quantized --format, or a quantized checkpoint")

    names: dict[str, Counter[str]] = defaultdict(Counter)
    distinct = {}
    for one in layers:
        distinct[key := repr(one._replace(name=""))] = one
        names[key][one.name] += 1
    return {
        m: [
            Row(
                ", ".join(names[key]),
                names[key].total(),
                one.plain or given.plain,
                _request(one, m, given, backends, device),
            )
            for key, one in distinct.items()
        ]
        for m in tokens
    }
