"""Finds the scheme of each layer of a checkpoint, and the tensors that are stored for it."""

import contextlib
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig
from gemm_router_checkpoints.keys import Config
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_serving import NAME, schemes

# A layer's entries on disk, each with its `dtype` and `shape` from the safetensors header.
Stored = dict[str, Mapping[str, Any]]
# Entries that only a quantized layer has.
_MARKS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
_CODES = ("F8", "I8", "U8", "I32")  # how the names of their types begin
_EXPERT = re.compile(r"(.+)\.\d+\.\w+")  # one projection of one of a layer's experts
# The engines load gpt-oss's blocks and scales under the names and shapes that ModelOpt has.
GPT_OSS = Scheme("modelopt", "mxfp4", (1, 32))


@contextlib.contextmanager
def refusing(method: str, layer: str) -> Iterator[None]:
    """Add the scheme and the layer's name to a refusal."""
    try:
        yield
    except (gr.Unsupported, gr.InvalidRequest) as error:
        raise gr.InvalidRequest(
            f"{NAME} cannot serve layer {layer!r} of this {method} checkpoint: {error}"
        ) from error


def _among(names: Collection[str], name: str) -> str:
    """A layer's name on disk, which may lack the model's outer modules, or else an empty one."""
    while name and name not in names:
        name = name.partition(".")[2]
    return name


class Checkpoint:
    """A `quantization_config`, which is empty for a dense model, and the tensors' headers."""

    def __init__(self, config: Config) -> None:
        self.quantization = QuantizationConfig(config)
        self.config = self.quantization.values
        self.method = self.quantization.method if config else "dense"
        self._stored: dict[str, Stored] = {}
        self._experts: dict[str, set[str]] = {}
        self._stores_g_idx, self._warned = False, set[str]()
        self._has_quantized_experts = False

    @property
    def has_act_order(self) -> bool:
        """Whether the config says that GPTQ's `g_idx` entries reorder any layer's columns."""
        every = self.quantization.every_setting()
        return self.method == "gptq" and any(one.get("desc_act") for one in every)

    @property
    def loads_g_idx(self) -> bool:
        """Whether they are loaded, to be applied or else to be checked against the config."""
        return self.has_act_order or (self.method == "gptq" and self._stores_g_idx)

    def note(self, headers: Mapping[str, Mapping[str, Any]]) -> None:
        """Learn which tensors are on disk."""
        for tensor, header in headers.items():
            layer, _, entry = tensor.rpartition(".")
            self._stored.setdefault(layer, {})[entry] = header
            self._stores_g_idx |= entry == "g_idx"
            if expert := _EXPERT.fullmatch(layer):
                self._experts.setdefault(expert[1], set()).add(layer)
            if ".experts." in tensor or len(header.get("shape", ())) > 2:
                self._has_quantized_experts |= header.get("dtype", "").startswith(_CODES)

    def rename(self, change: Callable[[list[str]], list[str]]) -> None:
        """Follow a model that has other names for its layers than the checkpoint has."""
        self.quantization.rename(change)
        old, self._stored, self._experts = self._stored, {}, {}
        self.note(
            {
                new: header
                for layer, entries in old.items()
                for entry, header in entries.items()
                for new in change([f"{layer}.{entry}"])
            }
        )

    def full_name(self, last: str) -> str:
        """The name on disk that ends this way, or else an empty one."""
        return next((name for name in self._stored if name.rpartition(".")[2] == last), "")

    def is_quantized_on_disk(self, name: str) -> bool:
        """Whether the tensors' names were read, and show that."""
        return bool(self._entries(name).keys() & _MARKS)

    def projections(self, name: str, merged: Mapping[str, Sequence[str]]) -> dict[str, Stored]:
        """What is stored for each projection of a layer. `merged` names those of merged layers."""
        last = name.rpartition(".")[2]
        parts = [last] if self._entries(name) else merged.get(last, [last])
        return {part: self._entries(name.removesuffix(last) + part) for part in parts}

    def scheme(self, name: str, merged: Mapping[str, Sequence[str]]) -> Scheme | None:
        """None for a dense layer."""
        if not self._is_quantized():
            return None
        if self.method == "mxfp4":
            gr.require(not self.is_quantized_on_disk(name), "that scheme is only for experts")
            return None
        parent = name.removesuffix(name.rpartition(".")[2])
        found = {part: self._scheme(parent + part, name) for part in self.projections(name, merged)}
        gr.require(len(set(found.values())) == 1, f"{', '.join(found)} have different schemes")
        return next(iter(found.values()))

    def experts_scheme(self, name: str) -> Scheme | None:
        """That of every projection of a layer's experts, or None if they are dense."""
        if not self._is_quantized() or (self._stored and not self._has_quantized_experts):
            return None
        if self.method == "mxfp4":
            return None if self.quantization.lists_as_dense(name) else GPT_OSS
        usual = [f"{name}.0.{part}_proj" for part in ("gate", "up", "down")]
        layers = self._experts.get(_among(self._experts, name), usual)
        found = {self._scheme(layer, name) for layer in layers}
        gr.require(len(found) == 1, "its experts' projections have different schemes")
        return found.pop()

    def experts_g_idx(self, name: str) -> str | None:
        """The name of the `g_idx` that is stored for a layer's experts, if there is one."""
        layers = self._experts.get(_among(self._experts, name), ())
        return self.g_idx({entry for layer in layers for entry in self._stored[layer]})

    def g_idx(self, entries: Collection[str]) -> str | None:
        """The same for a layer with these entries, which are none if no header was read."""
        if not entries:
            return "g_idx" if self.loads_g_idx else None
        return next((entry for entry in entries if entry.endswith("g_idx")), None)

    def warn(self, layer: str, fault: str) -> None:
        """Of something that the engines pass over. The first such layer stands for all."""
        if fault not in self._warned:
            self._warned.add(fault)
            text = f"{self.method} checkpoint: {layer}: {fault}"
            warnings.warn(text, gr.RouterWarning, stacklevel=2)

    def _is_quantized(self) -> bool:
        if self.config:
            schemes.require_served(self.quantization)
        return bool(self.config)

    def _entries(self, name: str) -> Stored:
        return self._stored[known] if (known := _among(self._stored, name)) else {}

    def _scheme(self, name: str, merged_name: str) -> Scheme | None:
        entries, settings = self._entries(name), self.quantization.settings(name)
        if self.is_quantized_on_disk(name):
            gr.require(settings, "it is quantized, and the config does not say how")
        elif entries:
            codes = entries.get("weight", {}).get("dtype", "")
            gr.require(not codes.startswith(_CODES), "it has codes, and no scales")
            return None
        elif not settings or any(map(self.quantization.lists_as_dense, (name, merged_name))):
            return None
        scheme = schemes.served(self.method, settings, "input_scale" in entries)
        return scheme._replace(act_order=self.has_act_order) if self.method == "gptq" else scheme
