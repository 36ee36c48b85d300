"""A checkpoint's `quantization_config`, and the settings in it that hold for each layer."""

import contextlib
import copy
import fnmatch
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gemm_router as gr
from gemm_router_checkpoints import keys
from gemm_router_checkpoints.inputs import Inputs, inputs_of
from gemm_router_checkpoints.keys import Config
from gemm_router_checkpoints.schemes import READERS, Scheme

_LEFT_DENSE = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")


def _fits(expression: str, name: str) -> bool:
    try:
        return bool(re.match(expression, name))
    except re.error as error:
        raise gr.Unsupported(f"{expression!r} is no regular expression ({error})") from None


def _listed(names: Any) -> list[str]:
    """One name, or lists of names, as a flat list."""
    if isinstance(names, list | tuple):
        return [name for inner in names for name in _listed(inner)]
    return [str(names)] if names else []


def _matches(pattern: str, name: str) -> bool:
    """Whether it is a regular expression or a wildcard that fits, or whole parts of the name."""
    if pattern.startswith("re:"):
        return _fits(pattern[3:], name)
    return f".{pattern}." in f".{name}." or fnmatch.fnmatchcase(name, pattern)


def method_of(config: Config) -> str:
    """The name of the scheme that a `quantization_config` declares."""
    method = config.get("quant_method")
    name = str(getattr(method, "value", method) or "").lower()
    if name.startswith("modelopt") or (not name and {"quantization", "quant_algo"} & set(config)):
        return "modelopt"
    if name.replace("_", "-").endswith("auto-round"):
        return "auto-round"
    if not name and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    return name.replace("compressed_tensors", "compressed-tensors") or "unnamed"


def warn_of_unknown(method: str, unknown: Sequence[str]) -> None:
    """Say that these keys of a config are ignored."""
    if unknown:
        warnings.warn(
            f"{method} checkpoint: its quantization_config has {', '.join(map(repr, unknown))}, "
            "which gemm-router does not know and ignores. If that changes what the weights mean, "
            "the model's output is wrong",
            gr.RouterWarning,
            stacklevel=2,
        )


class QuantizationConfig:
    """`obstacle` says why none of the checkpoint can be read, and `unknown` lists the odd keys."""

    def __init__(self, config: Config) -> None:
        self.method, self.values = method_of(config), copy.deepcopy(dict(config))
        self.obstacle: str | None = None
        self.unknown: list[str] = []
        self._dense: list[str] = []
        # The settings of single layers, of those that fit an expression, and of all the others.
        # Empty ones leave a layer dense.
        self._named: dict[str, Config] = {}
        self._patterns: dict[str, Config] = {}
        self._default: Config = {}
        self._unnamed: dict[Scheme, Config] = {}
        try:
            known = ", ".join(READERS)
            gr.require(self.method in READERS, f"the schemes that it reads are {known}")
            self.unknown = keys.unknown_keys(self.method, self.values)
            self.obstacle = keys.refused_key(self.method, self.values)
            self._sort_settings()
        except gr.Unsupported as error:
            self.obstacle = str(error)

    @property
    def rotated(self) -> bool:
        """Whether the input of each `mlp.down_proj` needs GPTQModel's Hadamard transform."""
        return self.method in ("gptq", "awq", "fp8") and bool(self.values.get("rotation"))

    def _sort_settings(self) -> None:
        if self.method == "modelopt":
            self.values |= self.values.get("quantization") or {}
        config = self.values
        self._dense = _listed([config.get(key) for key in _LEFT_DENSE])
        if self.method == "compressed-tensors":
            self._sort_groups()
        elif self.method == "modelopt" and "quantized_layers" in config:
            self._named = dict(config["quantized_layers"] or {})
        elif self.method in ("modelopt", "mxfp4"):
            self._default = config
        elif self.method == "auto-round":
            self._default = config
            for name, changes in (config.get("extra_config") or {}).items():
                settings = config | {k: v for k, v in (changes or {}).items() if v is not None}
                rules = self._patterns if re.search(r"[*\\]", name) else self._named
                rules[name] = {} if settings.get("bits") in (16, 32) else settings
        else:
            self._default = config
            for pattern, changes in (config.get("dynamic") or {}).items():
                settings = {} if pattern.startswith("-:") else config | (changes or {})
                self._patterns.setdefault(pattern.removeprefix("-:").removeprefix("+:"), settings)

    def _sort_groups(self) -> None:
        """In compressed-tensors, a name outranks a regular expression, and that a class."""
        sparse = self.values.get("sparsity_config")
        masked = isinstance(sparse, dict) and sparse.get("format") == "dense"
        gr.require(
            not sparse or masked, "its config has a sparsity_config, so its codes are sparse"
        )
        for group in filter(None, (self.values.get("config_groups") or {}).values()):
            settings = group | {"format": group.get("format") or self.values.get("format")}
            for target in _listed(group.get("targets")):
                self._named[target] = settings if group.get("weights") else {}
        self._default = self._named.pop("Linear", {})
        for target in sorted(name for name in self._named if name.startswith("re:")):
            self._patterns[target[3:]] = self._named.pop(target)

    def rename(self, change: Callable[[list[str]], list[str]]) -> None:
        """Follow a model that has other names for its layers than the checkpoint has."""
        self._dense = [
            new
            for name in self._dense
            for new in ([name] if name.startswith("re:") else change([name]))
        ]
        self._named = {new: one for name, one in self._named.items() for new in change([name])}

    def every_setting(self) -> list[Config]:
        """The settings of all kinds of quantized layer, the most general first."""
        every = (self._default, *self._patterns.values(), *self._named.values())
        return list({id(one): one for one in every if one}.values())

    def lists_as_dense(self, name: str) -> bool:
        """Whether the config names the layer among those that were left dense."""
        return any(_matches(pattern, name) for pattern in self._dense)

    def _own_settings(self, name: str) -> Config | None:
        if name in self._named:
            return self._named[name]
        return next((one for pattern, one in self._patterns.items() if _fits(pattern, name)), None)

    def settings(self, name: str) -> Config:
        """Those that hold for a layer. They are empty if it is dense."""
        listed = _listed(self.values.get("modules_in_block_to_quantize"))
        if listed and not any(_matches(pattern, name) for pattern in listed):
            return {}
        own = self._own_settings(name)
        return self._default if own is None else own

    def candidates(self, *names: str) -> list[Scheme]:
        """The schemes that a quantized layer, known by any of these names, may have.

        A writer may have known the layer by yet another name. So where no rule singles it out,
        every scheme in the config is a candidate, the most general first, and the tensors decide.
        """
        read = READERS[self.method]
        if own := next(filter(None, map(self._own_settings, names)), None):
            return [read(own)]
        if not self._unnamed:
            first, *others = self.every_setting() or [{}]
            self._unnamed[read(first)] = first
            for settings in others:
                with contextlib.suppress(gr.Unsupported):
                    self._unnamed.setdefault(read(settings), settings)
        return list(self._unnamed)

    def inputs(self, scheme: Scheme, format: str, *names: str) -> Inputs:
        """How the inputs of such a layer are rounded, if it proved to have that candidate."""
        own = next(filter(None, map(self._own_settings, names)), None)
        return inputs_of(self.method, own or self._unnamed[scheme], format)
