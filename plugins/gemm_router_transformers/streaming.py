"""Reads a dense checkpoint's weights one layer at a time, just before each is quantized.

transformers' loader maps whole files, and every page that it touches stays resident.
"""

import collections
import copy
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading as loader

import gemm_router as gr
from gemm_router_transformers import devices, recognition
from gemm_router_transformers.files import open_tensors

_DENSE = ("F64", "F32", "F16", "BF16")


def _candidates(model: Any) -> dict[str, nn.Parameter]:
    """The weights of linear and expert layers, but for those with a second name."""
    names = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    return {
        key: parameter
        for name, module in model.named_modules()
        if isinstance(module, recognition.LINEAR) or recognition.experts_layout(module)
        for key, parameter in module.named_parameters(name, recurse=False)
        if not key.endswith("bias") and names[id(parameter)] == 1 and key not in tied
    }


class DenseWeights:
    """Takes the large weights of an empty model away from transformers' loader.

    It takes only those that `files` hold in an ordinary way, and the loader sees to the rest.
    `transforms` are the loader's rules for turning the files' tensors into the model's.
    """

    def __init__(self, model: Any, files: Sequence[str], transforms: Sequence[Any]) -> None:
        self._model, self._files = model, open_tensors(files)
        self._renamings = [t for t in transforms if isinstance(t, loader.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loader.WeightConverter)]
        state, sources = model.state_dict(), collections.defaultdict(list)
        for key in sorted(self._files, key=loader.dot_natural_key):
            target, pattern = self._rename(key, state)
            sources[target].append((key, pattern))
        self._pending: dict[str, list[tuple[str, str | None]]] = {}
        for target, parameter in _candidates(model).items():
            if sources[target] and all(self._is_ordinary(*s, parameter) for s in sources[target]):
                self._pending[target] = sources[target]
                owner, _, name = target.rpartition(".")
                module = model.get_submodule(owner)
                # It keeps its place among the parameters, and initialisers can still name it.
                module._parameters[name], vars(module)[name] = None, parameter.detach()
        state = model.state_dict()
        unread = {self._rename(key, state)[0] for keys in self._pending.values() for key, _ in keys}
        self._ignored = model._keys_to_ignore_on_load_unexpected
        ours = {f"^{re.escape(key)}$" for key in unread}
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *ours}
        self._dtypes = model._get_dtype_plan(model.config.dtype)

    def hidden(self) -> dict[str, torch.Tensor]:
        """The empty weights that it has yet to read."""
        owners = {target: target.rpartition(".") for target in self._pending}
        return {t: vars(self._model.get_submodule(o))[name] for t, (o, _, name) in owners.items()}

    def _rename(self, key: str, state: dict[str, Any]) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        found: tuple[str, str | None] = loader.rename_source_key(
            key, self._renamings, self._converters, prefix, state
        )
        return (key, None) if found[0] not in state and key in state else found

    def _converter(self, pattern: str) -> Any:
        return next(c for c in reversed(self._converters) if pattern in c.source_patterns)

    def _is_ordinary(self, key: str, pattern: str | None, parameter: torch.Tensor) -> bool:
        stored = self._files[key].get_slice(key)
        if stored.get_dtype() not in _DENSE:
            return False
        if pattern is None:
            return list(stored.get_shape()) == list(parameter.shape)
        return len(self._converter(pattern).target_patterns) == 1

    def _tensor(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        stored: torch.Tensor = self._files[key].get_tensor(key)
        return stored.to(dtype)

    def _read(self, target: str, empty: torch.Tensor) -> torch.Tensor:
        sources = self._pending.pop(target)
        kept = (d for glob, d in self._dtypes.items() if re.search(glob.replace("*", ".*"), target))
        read = functools.partial(self._tensor, dtype=next(kept, empty.dtype))
        if (first := sources[0][1]) is None:
            return read(sources[0][0])
        converter = copy.deepcopy(self._converter(first))
        for key, pattern in sources:
            converter.add_tensor(target, key, pattern, functools.partial(read, key))
        (made,) = converter.convert(target, model=self._model, config=self._model.config).values()
        value: torch.Tensor = made[0] if isinstance(made, list) else made
        if value.shape != empty.shape:
            raise gr.InvalidRequest(
                f"the checkpoint holds {list(value.shape)} for {target}, not {list(empty.shape)}"
            )
        return value

    def _restore(self, target: str) -> None:
        owner, _, name = target.rpartition(".")
        module = self._model.get_submodule(owner)
        value = self._read(target, vars(module)[name]).to(devices.device_of(self._model, target))
        del vars(module)[name]
        module._parameters[name] = nn.Parameter(value)

    def restore(self, name: str) -> None:
        """Give a module and its children their weights."""
        module = self._model.get_submodule(name)
        for owner, one in [
            (name, module),
            *((f"{name}.{n}", m) for n, m in module.named_children()),
        ]:
            for target in [f"{owner}.{part}" for part in one._parameters]:
                if target in self._pending:
                    self._restore(target)

    def close(self) -> None:
        """Restore whatever nobody has asked for."""
        for target in list(self._pending):
            self._restore(target)
        self._model._keys_to_ignore_on_load_unexpected = self._ignored
        self._files.clear()
