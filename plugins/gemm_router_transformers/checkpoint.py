"""Finds the quantized weights in a checkpoint's files, and reads them one layer at a time."""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_checkpoints.weights import EXPANDED, read_whole_weight
from gemm_router_transformers import recognition, stacking
from gemm_router_transformers.files import open_tensors
from gemm_router_transformers.inputs import COLUMN_SCALE
from gemm_router_transformers.placement import Place, Placement
from gemm_router_transformers.stored import SavedInputs, StoredWeights
from gemm_router_transformers.ties import untie_stored
from gemm_router_transformers.usage import uses

OWN = "gemm_router"
_DENSE = ("F64", "F32", "F16", "BF16")
_BYTES = {"16": 2, "32": 4, "64": 8}  # by how the name of a dtype ends
_CACHE_SCALES = re.compile(r"(k|v|kv|q|prob)_(scale|zero_point)$")
_MXFP4_KEY = re.compile(r"(.*_proj)_(blocks|scales)")
_BITSANDBYTES_KEY = re.compile(r"(.*\.weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)")
# These store `[N, K]` whichever way the stock layer holds its weight.
_UNAMBIGUOUS = (OWN, "gptq", "awq", "mxfp4", "auto-round", "bitsandbytes")
Weight = torch.Tensor | gr.QTensor


class Piece(NamedTuple):
    """One tensor on disk: its place in the model, its dense form's key, and its keys by suffix."""

    place: Place
    name: str
    keys: dict[str, str]

    @property
    def layer_names(self) -> tuple[str, str]:
        """On disk, and in the model."""
        return self.name.removesuffix(".weight"), self.place.target.removesuffix(".weight")


class Checkpoint(StoredWeights):
    """Safetensors files. `source` is another tool's config, or else `inputs` is from ours.

    Its `dense` has the quantized routers, and the dense experts that are stored one by one, where
    transformers has no rule to stack them.
    """

    weights: dict[str, list[Piece]]
    dense: dict[str, list[Piece]]

    def __init__(
        self, files: Sequence[str], source: Mapping[str, Any] | None, inputs: SavedInputs
    ) -> None:
        self._config = None if source is None else QuantizationConfig(source)
        super().__init__(self._config.method if self._config else OWN)
        self.weights, self.dense = {}, {}
        self.rotated = self._config.rotated if self._config else inputs.rotated
        self._saved_act_quants = inputs.act_quants
        self._found: dict[str, Scheme] = {}  # what each piece proved to be
        self._interleaved: set[str] = set()
        self._embeddings: set[str] = set()
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise self.refusal("only safetensors files are read")
        self._files = open_tensors(files)

    @contextlib.contextmanager
    def _refusing(self, layer: str | None = None) -> Iterator[None]:
        try:
            yield
        except gr.Unsupported as reason:
            raise self.refusal(str(reason), layer) from None

    def _is_dense(self, key: str) -> bool:
        return self._files[key].get_slice(key).get_dtype() in _DENSE

    def _candidates(self) -> dict[str, dict[str, str]]:
        """Keys by suffix for what may be a quantized weight, under the key of its dense form."""
        groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key in self._files:
            stem, _, suffix = key.rpartition(".")
            if self.scheme == OWN:
                if f"{stem}.header" in self._files:
                    groups[stem][suffix] = key
            elif match := _MXFP4_KEY.fullmatch(key):
                groups[match[1]][match[2]] = key
            elif match := _BITSANDBYTES_KEY.fullmatch(key):
                groups[match[1]][f"weight.{match[2]}"] = key
            elif suffix != "bias" and not _CACHE_SCALES.fullmatch(suffix):
                groups[f"{stem}.weight"][suffix] = key
        return {
            name: keys
            for name, keys in groups.items()
            if "weight" not in keys
            or keys.keys() & {"weight_scale", "weight.absmax"}
            or not self._is_dense(keys["weight"])
        }

    def _schemes(self, piece: Piece) -> list[Scheme]:
        if self._config is None:
            return []
        if self._config.obstacle:
            raise gr.Unsupported(self._config.obstacle)
        return self._config.candidates(*piece.layer_names)

    def claim(self, model: Any, transforms: Sequence[Any]) -> set[str]:
        """See `StoredWeights`."""
        placement = Placement(model, transforms)
        claimed = self._claim_quantized(placement)
        if self._config:
            if self._config.obstacle:
                raise self.refusal(self._config.obstacle)
            warn_of_unknown(self.scheme, self._config.unknown)
        modules = dict(model.named_modules(remove_duplicate=False))
        for target in self.weights:
            self._sort_by_holder(modules, target)
        present = set(map(placement.renamed, self._files.keys() - claimed))
        self.shared = untie_stored(model, self.weights, present)
        for key in sorted(self._files.keys() - claimed):
            if self._claim_other(key, placement, modules):
                claimed.add(key)
        self.dense |= {target: self.weights.pop(target) for target in self.expanded}
        for target in (*self.weights, *self.dense):
            layout = recognition.experts_layout(modules[target.rpartition(".")[0]])
            if layout and layout.interleaved:
                self._interleaved.add(target)
        return set(map(placement.renamed, claimed))

    def _claim_quantized(self, placement: Placement) -> set[str]:
        claimed, state = set[str](), placement.state
        for name, keys in self._candidates().items():
            as_saved = self.scheme == OWN and name in state
            target = name if as_saved else placement.renamed(name)
            with self._refusing(target):
                if target in state and state[target].is_floating_point():
                    place = Place(name) if as_saved else placement.of_codes(name)
                elif target not in state and (found := placement.of_one_expert(name)):
                    place = found
                else:
                    continue
                if place.expert is None:  # a linear layer applies it to its input
                    keys.pop(COLUMN_SCALE, None)
                piece = Piece(place, name, keys)
                if place.target not in self.weights:  # a config is refused before the long part
                    self._schemes(piece)
            self.weights.setdefault(place.target, []).append(piece)
            claimed |= set(keys.values())
            if self.scheme == OWN and name in self._files:  # the tensor that stops other loaders
                claimed.add(name)
        return claimed

    def _claim_other(self, key: str, placement: Placement, modules: Mapping[str, Any]) -> bool:
        """Whether transformers can do without a tensor that is no part of a quantized weight."""
        target = placement.renamed(key)
        place = None if target in placement.state else placement.of_one_expert(key)
        target = place.target if place else target
        owner, _, suffix = target.rpartition(".")
        if target in self.weights:
            raise self.refusal(f"it is quantized only in part: {key} is dense", target)
        if target in placement.state:
            if placement.state[target].is_floating_point() and not self._is_dense(key):
                raise self.refusal(f"{key} is quantized in a form that is not read", target)
            if place:
                self.dense.setdefault(target, []).append(Piece(place, key, {"values": key}))
            return place is not None
        if suffix == COLUMN_SCALE and owner in modules:
            self.column_scales[owner] = self._files[key].get_tensor(key)
            return True
        if suffix == "bias" and f"{owner}.weight" in self.weights:
            return not self._files[key].get_tensor(key).any()  # AutoGPTQ gave every layer one
        if _CACHE_SCALES.search(suffix):  # the KV cache is not quantized here
            return _CACHE_SCALES.fullmatch(suffix) is not None
        in_model = owner in modules or placement.of_one_expert(f"{key.rpartition('.')[0]}.weight")
        if in_model and "scale" in suffix:
            raise self.refusal(f"the entry {suffix!r} is unknown, and cannot be ignored", owner)
        return False

    def _sort_by_holder(self, modules: Mapping[str, nn.Module], target: str) -> None:
        owner = target.rpartition(".")[0]
        module, (above, _, own) = modules[owner], owner.rpartition(".")
        if "experts" in modules[above]._modules and own in ("gate", "router"):
            holder: type = type(modules[above])
            called = (own, "weight") not in uses(holder).attributes
            if not (called and type(module) is nn.Linear):
                self.expanded[target] = "the model reads a router's weight directly"
        elif isinstance(module, nn.Embedding):
            self._embeddings.add(target)
        elif not (isinstance(module, recognition.LINEAR) or recognition.experts_layout(module)):
            kind = (
                "unknown experts" if recognition.looks_like_experts(module) else "no linear layer"
            )
            raise self.refusal(f"it is quantized, and {type(module).__name__} is {kind}", target)

    def nbytes(self, target: str) -> int:
        """Its size in the files."""
        keys = [key for piece in self.weights[target] for key in piece.keys.values()]
        headers = (self._files[key].get_slice(key) for key in keys)
        return sum(math.prod(h.get_shape()) * _BYTES.get(h.get_dtype()[-2:], 1) for h in headers)

    def _entries(self, piece: Piece) -> dict[str, torch.Tensor]:
        return {suffix: self._files[key].get_tensor(key) for suffix, key in piece.keys.items()}

    def _shards(
        self, pieces: Sequence[Piece], experts: int
    ) -> Iterator[tuple[Piece, list[dict[str, torch.Tensor]]]]:
        """For gate and then up, or for down: the first expert's piece, and each one's entries."""
        for shard in sorted({piece.place.shard for piece in pieces}):
            mine = {piece.place.expert: piece for piece in pieces if piece.place.shard == shard}
            for expert in range(experts):
                gr.require(expert in mine, f"expert {expert} is missing")
            gr.require(len(mine) == experts, f"it has more than the layer's {experts} experts")
            yield mine[0], [self._entries(mine[expert]) for expert in range(experts)]

    def _decode(self, piece: Piece, entries: Mapping[str, torch.Tensor]) -> gr.QTensor:
        faults: list[Exception] = []
        for scheme in self._schemes(piece):
            try:
                weight = read_whole_weight(entries, scheme)
            except (gr.InvalidRequest, gr.Unsupported) as fault:
                faults.append(fault)
            else:
                self._found[piece.name] = scheme
                return weight
        raise faults[0]

    def _kept(self, target: str, weight: gr.QTensor, dtype: torch.dtype) -> Weight:
        if weight.format != EXPANDED:
            return weight
        odd = "blocks cross its rows" if self.scheme == "bitsandbytes" else "codes have zero points"
        self.expanded[target] = f"no format holds it, since its {odd}"
        return weight.parts["data"].to(dtype)

    def _read_experts(
        self, piece: Piece, each: list[dict[str, torch.Tensor]], dtype: Any
    ) -> Weight:
        target = piece.place.target
        if self.scheme == "bitsandbytes":  # whose entries have no stacked form
            weights = [self._kept(target, self._decode(piece, one), dtype) for one in each]
            return stacking.stack_weights(weights)
        entries = stacking.stack_entries(each)
        scales = entries.pop(COLUMN_SCALE, None)
        weight = self._decode(piece, entries)
        if scales is None:
            return self._kept(target, weight, dtype)
        experts, _, k = weight.shape
        gr.require(scales.shape == (experts, k), f"its {COLUMN_SCALE} is not {k} floats")
        self.expanded[target] = f"each expert has a {COLUMN_SCALE}"
        return weight.dequantize().mul_(scales[:, None]).to(dtype)

    def _read(self, target: str, pieces: list[Piece], stock: torch.Tensor, turned: bool) -> Weight:
        weight: Weight
        if self.scheme == OWN:
            weight = gr.QTensor.from_state_dict(self._entries(pieces[0]))
        elif any(piece.place.expert is not None for piece in pieces):
            shards = [self._read_experts(*s, stock.dtype) for s in self._shards(pieces, len(stock))]
            weight = stacking.join(shards, target in self._interleaved)
        else:
            clear = not turned or self.scheme in _UNAMBIGUOUS
            gr.require(clear, "the layer's weight is transposed, so its scales may run along N")
            weight = self._decode(pieces[0], self._entries(pieces[0]))
            if target in self._embeddings and "qweight" in pieces[0].keys:
                self.expanded[target] = "its groups run across the tokens"
                weight = weight.dequantize(stock.dtype).T.contiguous()
            else:
                weight = self._kept(target, weight, stock.dtype)
        _require_shape(weight.shape, stock.shape)
        return weight

    def read(self, target: str, stock: torch.Tensor, transposed: bool) -> Weight:
        """See `StoredWeights`."""
        with self._refusing():
            return self._read(target, self.weights[target], stock, transposed)

    def read_dense(self, target: str, stock: torch.Tensor, transposed: bool) -> torch.Tensor:
        """See `StoredWeights`."""
        pieces = self.dense[target]
        if target in self.expanded:
            try:
                weight = self._read(target, pieces, stock, transposed)
            except gr.InvalidRequest as error:
                raise gr.InvalidRequest(f"{target.removesuffix('.weight')}: {error}") from None
            except gr.Unsupported as reason:
                raise self.refusal(str(reason), target) from None
            return stacking.values_of(weight).to(stock.dtype)
        with self._refusing(target):
            each = self._shards(pieces, len(stock))
            shards = [stacking.stack_entries(entries)["values"] for _, entries in each]
            gr.require(all(shard.dim() == stock.dim() for shard in shards), "it is misshapen")
            stack = stacking.join_dense(shards, target in self._interleaved)
            stack = stack.mT if transposed and stack.dim() == 3 else stack
            _require_shape(stack.shape, stock.shape)
        return stack.to(stock.dtype).contiguous()

    def act_quant(self, target: str, weight: gr.QTensor) -> str | None:
        """See `StoredWeights`."""
        if self._config is None:
            return self._saved_act_quants.get(target)
        piece = next(one for one in self.weights[target] if one.name in self._found)
        try:
            inputs = self._config.inputs(self._found[piece.name], weight.format, *piece.layer_names)
        except gr.Unsupported as reason:
            raise self.refusal(f"{reason}; name an act_quant, or leave it out") from None
        if inputs.static and weight.input_scale is None:
            raise self.refusal("its config says that its input's scale is static, and it has none")
        return inputs.act_quant


def _require_shape(stored: torch.Size, needed: torch.Size) -> None:
    gr.require(stored == needed, f"it holds {list(stored)}, and the layer is {list(needed)}")
