"""`GemmRouterConfig`: what to convert a model to, and the entry that a saved one's config holds."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

import gemm_router as gr
from gemm_router import kit
from gemm_router_transformers.checkpoint import OWN
from gemm_router_transformers.stored import AS_STORED, SavedInputs, StoredWeights

VERSION = 2  # which only a model with `SavedInputs` needs, so the others are saved as 1
QUANTIZE_OPTIONS = ("group_size", "symmetric", "per")
DENSE_FORMATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_OWN_OPTIONS = ("quantize", "skip", "act_quant", "head", "compile")
Quantizer = Callable[[torch.Tensor], gr.QTensor]


@register_quantization_config(OWN)
class GemmRouterConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained(quantization_config=...)`. The arguments are those of `load`."""

    # An earlier release's pickle lacks these.
    quantize: str | None = None
    head: str | None = None
    compile = False
    options: Mapping[str, Any] = MappingProxyType({})
    unknown: Sequence[str] = ()  # the keys that `from_dict` had no use for
    # `load` sets these for a checkpoint that is quantized already. `source` is its config, if
    # another tool wrote it, since a built-in quantizer's name cannot be taken over.
    stored = False
    source: Mapping[str, Any] | None = None
    opened: StoredWeights | None = None  # a kind of file that transformers is not shown
    inputs = SavedInputs()

    def __init__(
        self,
        quantize: str | None = None,
        *,
        skip: Collection[str] = (),
        act_quant: str | None = None,
        head: str | None = None,
        compile: bool = False,
        **options: Any,
    ) -> None:
        skip = [skip] if isinstance(skip, str) else skip
        if not isinstance(skip, Collection) or not all(isinstance(name, str) for name in skip):
            raise gr.InvalidRequest(f"skip={skip!r} is not a list of names")
        if not isinstance(compile, bool):
            raise gr.InvalidRequest(f"compile={compile!r} is not True or False")
        _require_known(options.keys() - set(QUANTIZE_OPTIONS))
        if options and quantize is None:
            raise gr.InvalidRequest(f"{', '.join(options)} needs quantize=")
        for name, value, known in (
            ("head", head, [*kit.FORMATS, *DENSE_FORMATS]),
            ("act_quant", act_quant, [*kit.FORMATS, AS_STORED]),
        ):
            if value is not None and value not in known:
                raise gr.InvalidRequest(f"{name}={value!r} is not one of {', '.join(known)}")
        self.quant_method = OWN
        self.quantize, self.options, self.skip = quantize, options, list(skip)
        self.act_quant, self.head, self.compile = act_quant, head, compile
        for quantizer in (self.quantizer(), self.head_quantizer()):
            if quantizer:  # bad options fail here, before the long part
                quantizer(torch.zeros(1, 256, dtype=torch.float32, device="cpu"))

    @property
    def version(self) -> int:
        """The earliest format that can hold it."""
        return VERSION if any(self.inputs) or self.act_quant == AS_STORED else 1

    def quantizer(self) -> Quantizer | None:
        """What rounds a layer's weight, if anything does."""
        if self.quantize is None:
            return None
        return functools.partial(gr.quantize, format=self.quantize, **self.options)

    def head_quantizer(self) -> Quantizer | None:
        """What rounds the output layer's weight, if `head` says to."""
        if self.head is None or self.head in DENSE_FORMATS:
            return None
        options = self.options if self.head == self.quantize else {}
        return functools.partial(gr.quantize, format=self.head, **options)

    @property
    def rounds(self) -> bool:
        """Whether it quantizes any weight."""
        return bool(self.quantizer() or self.head_quantizer())

    def require_dense_source(self) -> None:
        """Refuse what has no meaning for a model that is not quantized yet."""
        _require_known(self.unknown)
        if self.act_quant == AS_STORED:
            raise gr.InvalidRequest(f"act_quant={AS_STORED!r} needs a quantized checkpoint")
        if self.act_quant is not None and not self.rounds:
            raise gr.InvalidRequest("act_quant needs quantize=, or a quantized checkpoint")

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "GemmRouterConfig":
        """Read what `to_dict` wrote, in this release or an earlier one."""
        version = saved.get("version")
        if type(version) is not int or version < 1:
            raise gr.InvalidRequest(f"{OWN} checkpoint: its version, {version!r}, is damaged")
        if version > VERSION:
            raise gr.InvalidRequest(
                f"{OWN} checkpoint: it has format version {version}, and this release reads up "
                f"to {VERSION}; upgrade gemm-router"
            )
        known = {key: saved[key] for key in (*_OWN_OPTIONS, *QUANTIZE_OPTIONS) if key in saved}
        config = cls(**known)
        config.inputs = _read_inputs(saved.get("rotation"), saved.get("act_quants", {}))
        read = {*known, "quant_method", "version", "rotation", "act_quants"}
        config.unknown = sorted(saved.keys() - read)
        return config

    def to_dict(self) -> dict[str, Any]:
        """A converted model's has only what `saved` gets, which config.json holds."""
        asked = {key: value for key in _OWN_OPTIONS if (value := getattr(self, key))}
        saved: dict[str, Any] = {
            "quant_method": OWN,
            "version": self.version,
            "act_quant": self.act_quant,
        }
        if self.inputs.rotated:
            saved["rotation"] = "hadamard"
        if self.inputs.act_quants:
            saved["act_quants"] = dict(self.inputs.act_quants)
        return saved | asked | dict(self.options)


def _read_inputs(rotation: object, act_quants: object) -> SavedInputs:
    if rotation not in (None, "hadamard") or not isinstance(act_quants, Mapping):
        raise gr.InvalidRequest(f"{OWN} checkpoint: its rotation or its act_quants is damaged")
    return SavedInputs(rotation is not None, act_quants)


def _require_known(unknown: Collection[str]) -> None:
    """Refuse options that do not exist."""
    if unknown:
        known = ", ".join((*_OWN_OPTIONS, *QUANTIZE_OPTIONS))
        raise gr.InvalidRequest(f"there is no option {', '.join(sorted(unknown))}; use {known}")
