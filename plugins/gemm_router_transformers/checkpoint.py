"""Finds the quantized weights in a checkpoint's files, and reads them one layer at a time."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

import gemm_router as gr
from gemm_router_checkpoints.config import QuantizationConfig, warn_of_unknown
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_checkpoints.weights import read_whole_weight
from gemm_router_transformers import recognition, stacking
from gemm_router_transformers.placement import Place, Placement
from gemm_router_transformers.ties import untie_stored

OWN = "gemm_router"
_DENSE = ("F64", "F32", "F16", "BF16")
_CACHE_SCALES = re.compile(r"(k|v|kv|q|prob)_(scale|zero_point)$")
_MXFP4_KEY = re.compile(r"(.*_proj)_(blocks|scales)")
# These store `[N, K]` whichever way the stock layer holds its weight.
_UNAMBIGUOUS = (OWN, "gptq", "awq", "mxfp4")


class Piece(NamedTuple):
    """One tensor on disk: its place in the model, its dense form's key, and its keys by suffix."""

    place: Place
    name: str
    keys: dict[str, str]


class Checkpoint:
    """The part of a checkpoint that transformers cannot load. `source` is another tool's config.

    `weights` has the quantized parameters, by the model's names for them. `stacks` has the dense
    ones whose experts are stored one by one, where transformers has no rule to stack them.
    `shared` has those that are not stored, since they are tied to one of `weights`.
    """

    def __init__(self, files: Sequence[str], source: Mapping[str, Any] | None) -> None:
        self._config = None if source is None else QuantizationConfig(source)
        self.scheme = self._config.method if self._config else OWN
        self.weights: dict[str, list[Piece]] = {}
        self.stacks: dict[str, list[Piece]] = {}
        self.shared: dict[str, str] = {}
        self._interleaved: set[str] = set()
        self._files: dict[str, Any] = {}
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise self.refusal("only safetensors files are read")
        for file in files:
            # A mapped file's pages would stay resident beside the packed weights.
            opened: Any = safe_open(file, framework="pt", backend="pread")
            self._files |= dict.fromkeys(opened.keys(), opened)

    def refusal(self, reason: str, layer: str | None = None) -> gr.InvalidRequest:
        """The error for something that cannot be loaded."""
        where = f"{layer.removesuffix('.weight')}: " if layer else ""
        return gr.InvalidRequest(f"{where}{self.scheme} checkpoint: {reason}")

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
            elif suffix != "bias" and not _CACHE_SCALES.fullmatch(suffix):
                groups[f"{stem}.weight"][suffix] = key
        return {
            name: keys
            for name, keys in groups.items()
            if "weight" not in keys or "weight_scale" in keys or not self._is_dense(keys["weight"])
        }

    def _schemes(self, piece: Piece) -> list[Scheme]:
        if self._config is None:
            return []
        if self._config.obstacle:
            raise gr.Unsupported(self._config.obstacle)
        names = (piece.name, piece.place.target)
        return self._config.candidates(*(name.removesuffix(".weight") for name in names))

    def claim(self, model: Any, transforms: Sequence[Any]) -> set[str]:
        """Fill `weights` and `stacks` for an empty model.

        Returns the keys that need no loading by transformers, as its loader has them.
        """
        placement = Placement(model, transforms)
        claimed = self._claim_quantized(placement)
        if self._config:
            if self._config.obstacle:
                raise self.refusal(self._config.obstacle)
            warn_of_unknown(self.scheme, self._config.unknown)
        modules = dict(model.named_modules(remove_duplicate=False))
        for target in self.weights:
            self._require_holder(modules[target.rpartition(".")[0]], target)
        present = set(map(placement.renamed, self._files.keys() - claimed))
        self.shared = untie_stored(model, self.weights, present)
        for key in sorted(self._files.keys() - claimed):
            if self._claim_other(key, placement, modules):
                claimed.add(key)
        for target in (*self.weights, *self.stacks):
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
                self.stacks.setdefault(target, []).append(Piece(place, key, {"values": key}))
            return place is not None
        if _CACHE_SCALES.search(suffix):  # the KV cache is not quantized here
            return _CACHE_SCALES.fullmatch(suffix) is not None
        in_model = owner in modules or placement.of_one_expert(f"{key.rpartition('.')[0]}.weight")
        if in_model and "scale" in suffix:
            raise self.refusal(f"the entry {suffix!r} is unknown, and cannot be ignored", owner)
        return False

    def _require_holder(self, module: nn.Module, target: str) -> None:
        holders = (*recognition.LINEAR, nn.Embedding)
        if not (isinstance(module, holders) or recognition.experts_layout(module)):
            kind = (
                "unknown experts" if recognition.looks_like_experts(module) else "no linear layer"
            )
            raise self.refusal(f"it is quantized, and {type(module).__name__} is {kind}", target)

    def _entries(self, piece: Piece) -> dict[str, torch.Tensor]:
        return {suffix: self._files[key].get_tensor(key) for suffix, key in piece.keys.items()}

    def _shards(
        self, pieces: Sequence[Piece], experts: int
    ) -> Iterator[tuple[Piece, dict[str, torch.Tensor]]]:
        """For gate and then up, or for down: the first expert's piece, and the stack's entries."""
        for shard in sorted({piece.place.shard for piece in pieces}):
            mine = {piece.place.expert: piece for piece in pieces if piece.place.shard == shard}
            for expert in range(experts):
                gr.require(expert in mine, f"expert {expert} is missing")
            gr.require(len(mine) == experts, f"it has more than the layer's {experts} experts")
            each = [self._entries(mine[expert]) for expert in range(experts)]
            yield mine[0], stacking.stack_entries(each)

    def _decode(self, piece: Piece, entries: Mapping[str, torch.Tensor]) -> gr.QTensor:
        faults: list[Exception] = []
        for scheme in self._schemes(piece):
            try:
                return read_whole_weight(entries, scheme)
            except (gr.InvalidRequest, gr.Unsupported) as fault:
                faults.append(fault)
        raise faults[0]

    def read(self, target: str, shape: torch.Size, transposed: bool) -> gr.QTensor:
        """One of `weights`, which the model needs in `shape`, as `[..., N, K]`."""
        pieces = self.weights[target]
        with self._refusing():
            if self.scheme == OWN:
                weight = gr.QTensor.from_state_dict(self._entries(pieces[0]))
            elif any(piece.place.expert is not None for piece in pieces):
                shards = [self._decode(*shard) for shard in self._shards(pieces, shape[0])]
                weight = stacking.join_quantized(shards, target in self._interleaved)
            else:
                clear = not transposed or self.scheme in _UNAMBIGUOUS
                gr.require(clear, "the layer's weight is transposed, so its scales may run along N")
                weight = self._decode(pieces[0], self._entries(pieces[0]))
            _require_shape(weight.shape, shape)
        return weight

    def read_stack(self, target: str, stock: torch.Tensor, transposed: bool) -> torch.Tensor:
        """One of `stacks`, in the shape and dtype of the `stock` parameter."""
        with self._refusing(target):
            shards = [
                entries["values"] for _, entries in self._shards(self.stacks[target], len(stock))
            ]
            gr.require(all(shard.dim() == stock.dim() for shard in shards), "it is misshapen")
            stack = stacking.join_dense(shards, target in self._interleaved)
            stack = stack.mT if transposed and stack.dim() == 3 else stack
            _require_shape(stack.shape, stock.shape)
        return stack.to(stock.dtype).contiguous()


def _require_shape(stored: torch.Size, needed: torch.Size) -> None:
    gr.require(stored == needed, f"it holds {list(stored)}, and the layer is {list(needed)}")
