"""`compile=True`: has transformers' own `generate` decode with a compiled step."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from transformers import CompileConfig
from transformers.generation import GenerationMode

import gemm_router as gr
from gemm_router_transformers import dynamo
from gemm_router_transformers.cache import GrowingLayer, growing_cache
from gemm_router_transformers.projections import Step, find_joints

_ON_CPU = {
    # Dynamo's guards have checked the inputs, and the router's checks cover its outputs.
    "size_asserts": False,
    "alignment_asserts": False,
    # Between the products there are only short loops, which take less than waking a thread does.
    "cpp.min_chunk_size": 1 << 14,
    # Or each layer would compute the rotary angles again, and add up the residuals before it.
    "realize_reads_threshold": 1,
}
# With no dense layer left, torch's only matmuls are small ones, such as a router's or an adapter's.
# Calling oneDNN for one of those takes longer than a loop in the graph does.
_SMALL_MATMULS = {"post_grad_fusion_options": {"decompose_mm_pass": dict[str, int]()}}
_SHORTEST = 512  # tokens in a cache that cannot grow


def require_compilable(model: Any) -> None:
    """Refuse a model that has no decoding step, or whose step transformers cannot trace."""
    if not (model.can_generate() and model._can_compile_fullgraph):
        lack = "cannot be compiled" if model.can_generate() else "does not generate"
        raise gr.InvalidRequest(f"compile=True has no use: {type(model).__name__} {lack}")


def _decode(model: Any, step: Step, inputs: dict[str, Any]) -> Any:
    step.running = True
    try:
        return model(**inputs)
    finally:
        step.running, step.last = False, None


class Decoder:
    """Stands in for the two methods by which `generate` gets its cache and its compiled step.

    The model's `generation_config` is left alone, so it is saved as it was, and a caller can still
    pass a cache or ask for beam search or an assistant. Those run as they would have.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._step = model, Step()
        self._joints = find_joints(model, self._step)
        self._compiled: tuple[CompileConfig, Callable[..., Any], Callable[..., Any]] | None = None
        for joint in self._joints:
            joint.refresh()
        model._prepare_cache_for_generation = self.prepare_cache
        model.get_compiled_call = self.compiled_call

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def prepare_cache(
        self, settings: Any, arguments: dict[str, Any], mode: Any, batch: int, length: int
    ) -> Any:
        """`settings` is this call's own copy of the generation config."""
        model, on_cpu = self._model, self._model.device.type == "cpu"
        ordinary = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        ordinary &= not (settings.disable_compile or settings.is_assistant)
        free = arguments.get("cache") is None and settings.cache_implementation is None
        cache = None
        if ordinary and free and settings.use_cache is not False:
            if on_cpu and not model.config.is_encoder_decoder:
                cache = growing_cache(model.config)
            if cache is None:  # CUDA graphs need fixed addresses, so only the lengths are few
                settings.cache_implementation = "static"
                length = max(_SHORTEST, 1 << (length - 1).bit_length())
        if cache is None:
            type(model)._prepare_cache_for_generation(
                model, settings, arguments, mode, batch, length
            )
        else:
            arguments["cache"] = cache
        if ordinary and on_cpu and getattr(arguments.get("cache"), "is_compileable", False):
            options = _ON_CPU if model.router_report.left else _ON_CPU | _SMALL_MATMULS
            default = CompileConfig(mode=None, options=options)
            settings.compile_config = copy.copy(settings.compile_config or default)
            settings.compile_config._compile_all_devices = True

    def compiled_call(self, config: CompileConfig | None) -> Callable[..., Any]:
        """What `generate` calls for each token after the first."""
        config = config or self._model._default_compile_config()
        for joint in self._joints:
            joint.refresh()
        if self._compiled is None or self._compiled[0] != config:
            # Dynamo keeps only a few graphs for each code object, so each model has its own.
            own = types.FunctionType(_decode.__code__.replace(), globals())
            self._compiled = config, own, torch.compile(own, **config.to_dict())
        return _Generation(self._model, self._step, *self._compiled[1:])


class _Generation:
    """The steps of one call of `generate`, in which only the sizes of their inputs can change."""

    def __init__(
        self, model: Any, step: Step, function: Callable[..., Any], compiled: Callable[..., Any]
    ) -> None:
        self._model, self._step, self._function, self._compiled = model, step, function, compiled
        self._form: object = None
        self._checked: Callable[..., Any] | None = None

    def __call__(self, **inputs: Any) -> Any:
        model, step, layers = self._model, self._step, getattr(inputs.get("cache"), "layers", ())
        if not (layers and isinstance(layers[0], GrowingLayer)):
            return self._compiled(model, step, inputs)
        ids = inputs.get("input_ids")
        if ids is None or ids.shape[1] != 1 or not layers[0].is_initialized:
            return model(**inputs)  # a chunk of the prompt
        for layer in layers:
            layer.reserve(1)
        form = _form(inputs), [layer.max_cache_len for layer in layers]
        if self._checked is None or form != self._form:
            _mark_inputs(inputs)
            self._form = form
            self._checked = dynamo.checked(self._function, model=model, step=step, inputs=inputs)
        return (self._checked or self._compiled)(model, step, inputs)


def _form(value: Any) -> object:
    if isinstance(value, dict):
        return {name: _form(one) for name, one in value.items()}
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.is_contiguous() or value.stride()
    return value if isinstance(value, int | float | str) else id(value)


def _mark_inputs(inputs: dict[str, Any]) -> None:
    masks = inputs.get("attention_mask")
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, torch.Tensor):
            dynamo.mark_dynamic(mask, mask.dim() - 1)
    for name in ("input_ids", "position_ids"):
        if isinstance(t := inputs.get(name), torch.Tensor):
            dynamo.mark_dynamic(t, None)
