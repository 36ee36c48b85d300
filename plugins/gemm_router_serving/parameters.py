"""Each entry as the kind of parameter that an engine's loaders know how to merge and cut."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

import gemm_router as gr
from gemm_router_serving import NAME
from gemm_router_serving.entries import Entry, Share


@functools.cache
def _vector_each(kinds: Any) -> Any:
    class VectorEach(kinds.PerTensorScaleParameter):  # type: ignore[misc]
        """A vector for each merged projection.

        Were there one for all, the last would overwrite the others unseen, and vLLM's reload,
        which counts the values that it has copied, would end too soon.
        """

        def load_merged_column_weight(self, loaded_weight: torch.Tensor, **where: Any) -> None:
            self.data[self._shard_id_as_int(where["shard_id"])].copy_(loaded_weight)

        load_qkv_weight = load_merged_column_weight

    return VectorEach


def _kind(kinds: Any, entry: Entry, count: int) -> tuple[Any, tuple[int, ...], dict[str, int]]:
    if entry.each and not entry.shape:
        return kinds.PerTensorScaleParameter, (count,), {}
    if entry.each and count > 1:
        return _vector_each(kinds), (count, *entry.shape), {}
    dims = {"output_dim": entry.n_dim, "input_dim": entry.k_dim}
    given, cut = {key: dim for key, dim in dims.items() if dim is not None}, entry.k_dim is not None
    if entry.n_dim is None:
        return kinds.RowvLLMParameter if cut else kinds.BasevLLMParameter, entry.shape, given
    if entry.step == 8:
        kind = kinds.PackedvLLMParameter if cut else kinds.PackedColumnParameter
        return kind, entry.shape, given | {"packed_dim": entry.n_dim, "packed_factor": 8}
    if entry.step == 128:
        return kinds.BlockQuantScaleParameter, entry.shape, {"input_dim": 1} | given
    kind = kinds.ModelWeightParameter if cut else kinds.ChannelQuantScaleParameter
    return kind, entry.shape, given


def make_parameter(kinds: Any, entry: Entry, share: Share, loader: Callable[..., None]) -> Any:
    """It holds `entry.fill`. `kinds` is the engine's module of parameter classes."""
    kind, shape, dims = _kind(kinds, entry, len(share.rows))
    return kind(data=torch.full(shape, entry.fill, dtype=entry.dtype), weight_loader=loader, **dims)


def refuse_to_load(*_: object, **__: object) -> NoReturn:
    """The loader of a parameter that has been packed."""
    raise gr.InvalidRequest(
        f"{NAME} has packed this weight, so it can be updated only by a reload of the whole layer"
    )


def swap_in(
    layer: nn.Module,
    loaded: Iterable[str],
    packed: Mapping[str, gr.QTensor],
    loader: Callable[..., Any] | None = None,
) -> None:
    """Free the `loaded` parameters, and list the packed weights' parts in their place.

    `packed` is keyed by the codes' names. An empty tensor keeps each of those names, for code that
    wants their dtype or device. With a `loader` for what may still arrive, every name is kept.
    """
    for name in loaded:
        old = getattr(layer, name)
        delattr(layer, name)
        if loader or name in packed:
            empty: Any = nn.Parameter(old.data.new_empty(0), requires_grad=False)
            empty.weight_loader, empty.is_swapped = loader or refuse_to_load, True
            layer.register_parameter(name, empty)
    for codes, weight in packed.items():
        for name, part in weight.parts.items():
            layer.register_parameter(f"packed_{codes}_{name}", nn.Parameter(part, False))


def is_swapped(parameter: torch.Tensor) -> bool:
    """Whether it is an empty tensor that `swap_in` left."""
    return hasattr(parameter, "is_swapped")


def swap_out(layer: nn.Module) -> None:
    """Remove what `swap_in` put there, to make room for a reload. The packed weights live on."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if name.startswith("packed_") or is_swapped(parameter):
            delattr(layer, name)
