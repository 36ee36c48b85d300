"""The quantizer that transformers calls to load and to save a model with quantized weights."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.logging import tqdm

import gemm_router as gr
from gemm_router_checkpoints.config import warn_of_unknown
from gemm_router_transformers import devices, heap, recognition
from gemm_router_transformers.checkpoint import OWN, Checkpoint
from gemm_router_transformers.completeness import require_complete
from gemm_router_transformers.config import GemmRouterConfig
from gemm_router_transformers.conversion import Conversion
from gemm_router_transformers.inputs import transform_inputs
from gemm_router_transformers.stored import SavedInputs, StoredWeights
from gemm_router_transformers.streaming import DenseWeights

RouterConfig = GemmRouterConfig  # an earlier release's pickles look for it here


@register_quantizer(OWN)
class RouterQuantizer(HfQuantizer):  # type: ignore[misc]
    """Hides the large weights from transformers' loader, and then reads them itself."""

    quantization_config: GemmRouterConfig
    is_trainable = True  # with adapters, which `Trainer` then demands
    _checkpoint: StoredWeights | None = None
    _device_map: Any = None  # a strategy until it has chosen, and then a map of several devices
    _sized: Any = None  # the model, while a strategy weighs it
    _dense_files: list[str] | None = None
    _unread: DenseWeights | None = None
    _routes_attention = True

    @property
    def _stored(self) -> bool:
        """Whether the files are quantized already."""
        return bool(self.pre_quantized or self.quantization_config.stored)

    def validate_environment(self, device_map: Any = None, **_: object) -> None:
        """Refuse wrong options before any download. A strategy's choice comes here too."""
        config = self.quantization_config
        if devices.offloads(device_map):
            raise gr.InvalidRequest(
                f"device_map={device_map!r}: quantized weights cannot be offloaded to disk"
            )
        if self._sized is not None:
            devices.remove_stand_ins(self._sized)
            # The loader goes on with this very dict, and would have accelerate dispatch by it.
            self._sized, for_loader = None, dict(self.update_device_map(device_map))
            device_map.clear()
            device_map.update(for_loader)
            return
        if not self._stored:
            config.require_dense_source()
        elif config.quantize is not None:
            raise gr.InvalidRequest(f"quantize={config.quantize!r}: it is already quantized")
        else:
            warn_of_unknown(OWN, config.unknown)

    def update_device_map(self, device_map: Any) -> Any:
        """The loader puts its share of a spread model on the CPU, and `devices` does the rest."""
        several = isinstance(device_map, dict) and len(set(device_map.values())) > 1
        self._device_map = dict(device_map) if several else None
        if device_map in devices.STRATEGIES:
            self._device_map = device_map
        return {"": "cpu"} if several else device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """A caller who names an implementation gets exactly that."""
        self._routes_attention = config._attn_implementation is None
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **unused: object
    ) -> None:
        if not self._stored:
            readable = all(str(file).endswith(".safetensors") for file in checkpoint_files or ())
            sharded = getattr(model.config, "distributed_config", None) is not None
            self._dense_files = checkpoint_files if readable and not sharded else None
            return
        config = self.quantization_config
        self._checkpoint = config.opened or Checkpoint(
            checkpoint_files, config.source, config.inputs
        )
        keys = self._checkpoint.claim(model, get_model_conversion_mapping(model))
        hidden = (*self._checkpoint.weights, *self._checkpoint.shared, *self._checkpoint.dense)
        for target in hidden:
            # As a plain attribute with no memory, it is neither loaded nor allocated, and the
            # model's initialisers can still name it.
            owner, _, name = target.rpartition(".")
            module = model.get_submodule(owner)
            empty = getattr(module, name).detach()
            delattr(module, name)
            setattr(module, name, empty)
        require_complete(model, self._checkpoint.scheme, keys)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> Any:
        """Only here are all the loader's rules known, a `key_mapping` among them."""
        files, self._dense_files = self._dense_files, None
        if files:
            self._unread = DenseWeights(model, files, weight_conversions)
        if self._device_map in devices.STRATEGIES:
            self._sized = model
            devices.add_stand_ins(model, self._hidden_sizes(model))
        return super().update_weight_conversions(weight_conversions, model)

    def _hidden_sizes(self, model: Any) -> dict[str, int]:
        if checkpoint := self._checkpoint:
            dense = {key: operator.attrgetter(key)(model).nbytes for key in checkpoint.dense}
            return dense | {key: checkpoint.nbytes(key) for key in checkpoint.weights}
        hidden = self._unread.hidden() if self._unread else {}
        quantize = self.quantization_config.quantizer()
        sample = torch.zeros(128, 256, dtype=model.config.dtype, device="cpu")
        share = quantize(sample).nbytes / sample.nbytes if quantize else 1
        return {key: int(empty.nbytes * share) for key, empty in hidden.items()}

    def postprocess_model(self, model: Any, **_: object) -> Any:
        """Convert the model, now that transformers has loaded its share of it."""
        config, checkpoint, unread = self.quantization_config, self._checkpoint, self._unread
        self._checkpoint = self._unread = None
        if self._device_map:
            devices.move_loaded(model, self._device_map)
        if checkpoint:
            _set_dense(model, checkpoint)
        conversion = Conversion(model, config, checkpoint, unread)
        for name, layer in _with_progress(model, conversion):
            model.set_submodule(name, layer)
            heap.release()
        if unread:
            unread.close()
        if checkpoint:
            _require_replaced(model, checkpoint)
            model.all_tied_weights_keys |= checkpoint.shared
            transform_inputs(model, checkpoint)
            conversion.report.expanded |= checkpoint.expanded
            config.inputs = SavedInputs(checkpoint.rotated, conversion.act_quants)
        if self._device_map:
            devices.send_inputs(model, model._skip_keys_device_placement)
        if checkpoint or config.rounds:
            self.mark(model)
        else:  # it is saved as a stock model, in the checkpoint's own names
            del model.hf_quantizer, model.quantization_method, model.config.quantization_config
            model.is_quantized = False
        conversion.finish(self._routes_attention)
        return model

    def mark(self, model: Any) -> None:
        """Make a model with quantized weights save them as they are."""
        asked = self.quantization_config
        self.quantization_config = GemmRouterConfig(act_quant=asked.act_quant)
        self.quantization_config.inputs = asked.inputs
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, OWN
        super().postprocess_model(model)
        # Saving would otherwise split and rename codes and scales as if they were dense weights.
        model._weight_conversions = []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """What is saved. Each quantized parameter's own key gets a tensor of the wrong shape.

        Where this package is not imported, transformers would otherwise only warn that the
        parameter is missing, and give the layer random weights.
        """
        state: dict[str, Any] = model.state_dict()
        headers = {key: t for key, t in state.items() if key.endswith(".header")}
        # Tied weights share a header, and so share this too.
        marks = {id(t): torch.full((1,), torch.nan, device="cpu") for t in headers.values()}
        return state | {key.removesuffix(".header"): marks[id(t)] for key, t in headers.items()}, {}

    def is_serializable(self) -> bool:
        """`save_pretrained` works."""
        return True

    @property
    def is_compileable(self) -> bool:
        """Routed layers trace as one op each."""
        return True


def _with_progress(model: Any, conversion: Conversion) -> Iterator[tuple[str, torch.nn.Module]]:
    report = conversion.report
    total = sum(
        isinstance(module, recognition.LINEAR) or recognition.experts_layout(module) is not None
        for module in model.modules()
    )
    shown = 0
    with tqdm(total=total, desc="Converting layers") as bar:
        for swap in conversion.swaps():
            yield swap
            done = min(total, len(report.linear) + len(report.experts) + len(report.left))
            bar.update(done - shown)
            shown = done
        bar.update(total - shown)


def _set_dense(model: Any, checkpoint: StoredWeights) -> None:
    """Give back the dense parameters that were hidden from the loader, now with their values."""
    for target in checkpoint.dense:
        owner, _, name = target.rpartition(".")
        module = model.get_submodule(owner)
        layout = recognition.experts_layout(module)
        values = checkpoint.read_dense(
            target, getattr(module, name), bool(layout and layout.transposed)
        )
        parameter = torch.nn.Parameter(values.to(devices.device_of(model, target)))
        tied = [key for key, source in checkpoint.shared.items() if source == target]
        for key in (target, *tied):
            owner, _, name = key.rpartition(".")
            setattr(model.get_submodule(owner), name, parameter)
        model.all_tied_weights_keys |= {key: checkpoint.shared.pop(key) for key in tied}


def _require_replaced(model: Any, checkpoint: StoredWeights) -> None:
    """A stock layer that stayed would compute with an empty weight, and torch may not object."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for target in (*checkpoint.weights, *checkpoint.shared):
        owner, _, name = target.rpartition(".")
        held = getattr(modules.get(owner), name, None)
        if type(held) is torch.Tensor and held.is_meta:
            raise checkpoint.refusal("it is quantized, and no routed layer took it", target)
