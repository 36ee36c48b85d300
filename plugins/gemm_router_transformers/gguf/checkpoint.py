"""Gives a GGUF file's tensors the names and the order of rows that transformers' models have."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers.integrations.gguf.gguf_conversion_mapping import DENSE_DECODER_RENAMINGS

import gemm_router as gr
from gemm_router_transformers.gguf.files import DENSE_TYPES, Tensor, read_headers, refusal
from gemm_router_transformers.gguf.metadata import ROPE_FACTORS, config_values
from gemm_router_transformers.stored import StoredWeights
from gemm_router_transformers.ties import untie_stored

_LAST_NORM = "output_norm.weight"
# What transformers' table leaves to each architecture.
_NAMES = {
    _LAST_NORM: "model.norm.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "ffn_gate_inp.weight": "mlp.gate.weight",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    **{f"ffn_{part}_exps.weight": "mlp.experts.gate_up_proj" for part in ("gate", "up", "gate_up")},
}
_OWN_NAMES = {
    "gemma3_text": {
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
    },
    "granitemoe": {
        key: name.replace("mlp.gate.", "mlp.router.").replace("mlp.", "block_sparse_moe.")
        for key, name in _NAMES.items()
    },
}
# For these, the converter puts the two rows that RoPE turns together side by side.
_INTERLEAVED = ("llama", "mixtral", "granitemoe")
_LAST_PARTS = re.compile(r"\w+\.\w+$")


def _model_name(name: str, model_type: str) -> str:
    names = _NAMES | _OWN_NAMES.get(model_type, {})
    for renaming in DENSE_DECODER_RENAMINGS:
        name = renaming.rename_source_key(name)[0]
    return _LAST_PARTS.sub(lambda found: names.get(found[0], found[0]), name)


def _is_kept(kind: str, row_bytes: int) -> bool:
    """Whether `from_gguf` reads the type."""
    try:
        gr.QTensor.from_gguf(torch.zeros(1, row_bytes, dtype=torch.uint8, device="cpu"), kind)
    except gr.InvalidRequest:
        return False
    return True


class _Parameter(NamedTuple):
    """The tensors that make one, one after another along N.

    `head` is the size of each, if their rows are interleaved. `offset` was added to its values.
    """

    tensors: list[Tensor]
    head: int
    offset: int

    @property
    def names(self) -> str:
        return " and ".join(tensor.name for tensor in self.tensors)

    def _in_order(self, rows: torch.Tensor) -> torch.Tensor:
        if not self.head:
            return rows
        return torch.unflatten(rows, 0, (-1, self.head // 2, 2)).transpose(1, 2).flatten(0, 2)

    def blocks(self) -> torch.Tensor:
        first, *others = self.tensors
        if not others:
            return self._in_order(first.read())
        experts, n, _ = first.shape
        shape = (experts, len(self.tensors), n, first.row_bytes)
        data = torch.empty(shape, dtype=torch.uint8, device="cpu")
        for shard, tensor in enumerate(self.tensors):
            for expert in range(experts):
                tensor.read_into(data[expert, shard], expert * n * first.row_bytes)
        return data.flatten(1, 2)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        if self.offset:
            return (self.tensors[0].expand(torch.float32) - self.offset).to(dtype)
        first, *others = (tensor.expand(dtype) for tensor in self.tensors)
        return torch.cat([first, *others], 1) if others else self._in_order(first)


class GgufCheckpoint(StoredWeights):
    """`locate` finds a file by its name. `config` has the values of the model's config."""

    weights: dict[str, _Parameter]
    dense: dict[str, _Parameter]

    def __init__(self, name: str, locate: Callable[[str], str]) -> None:
        super().__init__("gguf")
        metadata, self._tensors = read_headers(name, locate)
        self.config = config_values(name, metadata, self._tensors)
        self.weights, self.dense = {}, {}

    @property
    def dtype(self) -> torch.dtype:
        """The model's, by transformers' rule: that of a dense file, and otherwise float32."""
        kinds = {tensor.type for tensor in self._tensors.values()} - {"F32"}
        return DENSE_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def state_for_loader(self) -> dict[str, torch.Tensor]:
        """The one tensor that transformers gets, since it asks a parameter for the device."""
        if _LAST_NORM not in self._tensors:
            raise refusal(_LAST_NORM, "missing from its files")
        norm = _Parameter([self._tensors[_LAST_NORM]], 0, self._offset(_LAST_NORM))
        return {_NAMES[_LAST_NORM]: norm.values(torch.float32)}

    def _offset(self, name: str) -> int:
        """Gemma's norms add 1 to their weights, which the converter has done for them."""
        return int(self.config["model_type"] == "gemma3_text" and name.endswith("norm.weight"))

    def _parameters(self, model: Any) -> dict[str, _Parameter]:
        model_type, state = self.config["model_type"], model.state_dict()
        found: dict[str, _Parameter] = {}
        for name in sorted(self._tensors.keys() - {ROPE_FACTORS}):  # so gate comes before up
            target = _model_name(name, model_type)
            if target not in state:
                raise refusal(name, f"nothing in {type(model).__name__} uses it")
            turned = model_type in _INTERLEAVED and (".attn_q." in name or ".attn_k." in name)
            empty = _Parameter([], self.config["head_dim"] * turned, self._offset(name))
            found.setdefault(target, empty).tensors.append(self._tensors[name])
        for target, parameter in found.items():
            needed = list(state[target].shape)
            if len(parameter.tensors) > 1:
                needed[1] //= 2
            for tensor in parameter.tensors:
                if list(tensor.shape) != needed or len(parameter.tensors) > 2:
                    held = list(tensor.shape)
                    raise refusal(tensor.name, f"it holds {held}, and {target} needs {needed}")
        return found

    def claim(self, model: Any, transforms: Sequence[Any]) -> set[str]:
        """See `StoredWeights`."""
        widths = {t.type: t.row_bytes for t in self._tensors.values()}
        kept = {kind for kind, width in widths.items() if _is_kept(kind, width)}
        for target, parameter in self._parameters(model).items():
            kinds = sorted({tensor.type for tensor in parameter.tensors})
            if set(kinds) <= DENSE_TYPES.keys():
                pass
            elif len(kinds) > 1:
                self.expanded[target] = f"its gate and up differ in type: {' and '.join(kinds)}"
            elif kinds[0] not in kept:
                self.expanded[target] = f"no format holds {kinds[0]}"
            elif "ffn_gate_inp" in parameter.names or len(parameter.tensors[0].shape) < 2:
                self.expanded[target] = "the model reads it directly"
            else:
                self.weights[target] = parameter
                continue
            self.dense[target] = parameter
        self.dense.pop(_NAMES[_LAST_NORM], None)
        self.shared = untie_stored(model, {*self.weights, *self.dense}, ())
        return set()

    def nbytes(self, target: str) -> int:
        """Its size in the file."""
        return sum(tensor.nbytes for tensor in self.weights[target].tensors)

    def read(self, target: str, stock: torch.Tensor, transposed: bool) -> gr.QTensor:
        """One of `weights`."""
        parameter = self.weights[target]
        blocks = parameter.blocks()
        try:
            return gr.QTensor.from_gguf(blocks, parameter.tensors[0].type)
        except gr.InvalidRequest as error:
            raise refusal(parameter.names, str(error)) from None

    def read_dense(self, target: str, stock: torch.Tensor, transposed: bool) -> torch.Tensor:
        """One of `dense`."""
        return self.dense[target].values(stock.dtype)
