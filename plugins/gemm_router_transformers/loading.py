"""`load`: the one entry point."""

import copy
import functools
import os
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

import gemm_router as gr
from gemm_router_checkpoints.config import method_of
from gemm_router_transformers import devices
from gemm_router_transformers.checkpoint import OWN
from gemm_router_transformers.config import QUANTIZE_OPTIONS, GemmRouterConfig
from gemm_router_transformers.conversion import Conversion
from gemm_router_transformers.declaration import Find, as_dict, take_quantization
from gemm_router_transformers.quantizer import RouterQuantizer
from gemm_router_transformers.stored import AS_STORED

_FILE_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_NOT_TAKEN = ("quantization_config", "output_loading_info")
# Entries that only a quantized layer has.
_MARKS = (
    "qweight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "quant_state",
    "SCB",
    "absmax",
)


def load(
    name_or_model: str | os.PathLike[str] | torch.nn.Module,
    quantize: str | None = None,
    *,
    skip: Collection[str] = (),
    act_quant: str | None = None,
    head: str | None = None,
    compile: bool = False,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """An ordinary transformers model whose linear and expert layers run through the router.

    Its `router_report` is a `Report` of what was converted, what was left, and why.

    Args:
        name_or_model: A name on the Hugging Face hub, a folder, or a loaded model, which may be
            inside another module, such as a `SentenceTransformer`. A model is converted in place
            and returned; if this raises, it is as it was.
        quantize: A format for the weights of a model that is not quantized yet.
        skip: Names or shell patterns of layers to leave, or of any module above them.
        act_quant: A format to round the input of each quantized layer to. With `"checkpoint"`,
            each layer has the one that the checkpoint's config gives it.
        head: The output layer's format. `"bf16"`, `"f16"` and `"f32"` only pack it. If it is tied
            to the embedding, it is held once, and the embedding reads its rows.
        compile: Whether `generate` decodes in a compiled graph, with a static cache.
        model_class: The class or auto class to load with, if not the one that the config names.
        **kwargs: `group_size`, `symmetric` and `per` go to `gr.quantize`, and the rest to
            `from_pretrained`. With `gguf_file`, that file's weights stay quantized.

    Raises:
        InvalidRequest: An argument is wrong, or the checkpoint cannot be read as it is.
    """
    options = {name: kwargs.pop(name) for name in QUANTIZE_OPTIONS if name in kwargs}
    wanted = GemmRouterConfig(
        quantize, skip=skip, act_quant=act_quant, head=head, compile=compile, **options
    )
    if not isinstance(name_or_model, str | os.PathLike):
        model = _transformer_in(name_or_model)
        _require_convertible(model, [*kwargs, "model_class"] if model_class else kwargs)
        wanted.require_dense_source()
        conversion = Conversion(model, wanted)
        # The caller's model changes only once nothing can fail.
        _install(model, wanted, list(conversion.swaps()))
        conversion.finish(attention=True)
        vars(name_or_model)["router_report"] = conversion.report
        return name_or_model

    name = os.fspath(name_or_model)
    for option in _NOT_TAKEN:
        if option in kwargs:
            raise gr.InvalidRequest(f"load does not take {option}")
    if kwargs.get("gguf_file") is not None:
        return _load_gguf(name, wanted, model_class, kwargs)
    config, kwargs = _read_config(name, kwargs)
    if (settings := take_quantization(config, _finder(name, kwargs))) is not None:
        _describe_checkpoint(wanted, settings)
    else:
        wanted.require_dense_source()
    if wanted.stored or (wanted.rounds and not devices.offloads(kwargs.get("device_map"))):
        kwargs["quantization_config"] = wanted
    model, loaded = (model_class or _class_for(config)).from_pretrained(
        name, config=config, output_loading_info=True, **kwargs
    )
    if not wanted.stored:
        _require_dense(loaded["unexpected_keys"])
    if "quantization_config" not in kwargs:
        conversion = Conversion(model, wanted)
        _install(model, wanted, conversion.swaps())  # frees each old layer at once
        conversion.finish(
            attention=not (kwargs.get("attn_implementation") or config._attn_implementation)
        )
    return model


def _install(
    model: Any, wanted: GemmRouterConfig, swaps: Iterable[tuple[str, torch.nn.Module]]
) -> None:
    for name, layer in swaps:
        model.set_submodule(name, layer)
    if wanted.rounds:
        RouterQuantizer(wanted).mark(model)


def _transformer_in(given: object) -> Any:
    """The one transformers model that `given` is or holds."""

    def outermost(module: object) -> list[object]:
        if isinstance(module, transformers.PreTrainedModel):
            return [module]
        children = module.children() if isinstance(module, torch.nn.Module) else ()
        return [found for child in children for found in outermost(child)]

    found, kind = list(dict.fromkeys(outermost(given))), type(given).__name__
    if not found:
        raise gr.InvalidRequest(f"load takes a name, a folder or a transformers model, got {kind}")
    if len(found) > 1:
        raise gr.InvalidRequest(f"{kind} holds {len(found)} transformers models; load each in turn")
    return found[0]


def _require_dense(unread: Collection[str]) -> None:
    """transformers only warns of these, and leaves random weights, or codes without scales."""
    for key in sorted(unread):
        layer, _, entry = key.rpartition(".")
        if entry in _MARKS:
            raise gr.InvalidRequest(
                f"{layer}: it has a {entry}, so it is quantized, and config.json has no "
                "quantization_config to say how"
            )


def _require_convertible(model: Any, unused: Collection[str]) -> None:
    if unused:
        raise gr.InvalidRequest(f"{', '.join(unused)} has no use: the model is already loaded")
    if hasattr(model, "router_report"):
        raise gr.InvalidRequest("the model is already converted")
    if settings := getattr(model.config, "quantization_config", None):
        scheme = method_of(as_dict(settings))
        held = (n for n, m in model.named_modules() if any(hasattr(m, mark) for mark in _MARKS))
        if scheme != OWN:
            raise gr.InvalidRequest(
                f"{next(held, type(model).__name__)}: it is already quantized by {scheme}; "
                "give load the checkpoint's name or folder instead"
            )


def _read_config(name: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the arguments that are left for `from_pretrained`."""
    config = kwargs.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), kwargs
    dtypes = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    both = {key: kwargs[key] for key in (*_FILE_OPTIONS, "trust_remote_code") if key in kwargs}
    config, rest = transformers.AutoConfig.from_pretrained(
        config or name, return_unused_kwargs=True, **kwargs
    )
    return config, rest | both | dtypes


def _finder(name: str, kwargs: dict[str, Any]) -> Find:
    where = {key: kwargs[key] for key in _FILE_OPTIONS if key in kwargs}
    return functools.partial(
        cached_file,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **where,
    )


def _load_gguf(
    name: str, wanted: GemmRouterConfig, model_class: Any, kwargs: dict[str, Any]
) -> Any:
    try:
        from gemm_router_transformers.gguf.checkpoint import GgufCheckpoint
    except ModuleNotFoundError as error:
        raise gr.InvalidRequest(f"gguf_file needs the package {error.name}; install it") from None
    _describe_checkpoint(wanted, {"quant_method": "gguf"})
    where = {key: kwargs.pop(key) for key in _FILE_OPTIONS if key in kwargs}
    wanted.opened = opened = GgufCheckpoint(
        os.fspath(kwargs.pop("gguf_file")),
        lambda file: file if os.path.isfile(file) else cached_file(name, file, **where),
    )
    dtypes = [kwargs.pop(key, None) for key in ("dtype", "torch_dtype")]
    dtype = next((one for one in dtypes if one not in (None, "auto")), opened.dtype)
    config = kwargs.pop("config", None)
    if config is None:
        kind = transformers.CONFIG_MAPPING[opened.config["model_type"]]
        config, kwargs = kind.from_dict(dict(opened.config), return_unused_kwargs=True, **kwargs)
    elif not isinstance(config, transformers.PreTrainedConfig):
        raise gr.InvalidRequest(f"with gguf_file, config={config!r} must be a config object")
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        model_class = (model_class or transformers.AutoModelForCausalLM)._model_mapping[
            type(config)
        ]
    state = opened.state_for_loader()
    model = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, quantization_config=wanted, **kwargs
    )
    model.name_or_path = model.config.name_or_path = name
    return model


def _describe_checkpoint(wanted: GemmRouterConfig, settings: dict[str, Any]) -> None:
    scheme, wanted.stored = method_of(settings), True
    if wanted.quantize is not None:
        raise gr.InvalidRequest(
            f"quantize={wanted.quantize!r}: it is already a {scheme} checkpoint"
        )
    if scheme == OWN:
        saved = GemmRouterConfig.from_dict(settings)
        wanted.unknown, wanted.inputs = saved.unknown, saved.inputs
        if wanted.act_quant in (None, AS_STORED):
            wanted.act_quant = saved.act_quant
    else:
        wanted.source = settings


def _class_for(config: Any) -> Any:
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    causal = remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel
