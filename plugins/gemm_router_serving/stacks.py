"""One rank's share of the gate and up, or the down, projections of a layer's experts.

The engines' own loaders for experts go by the names of their quantization methods, and let a gate's
input scale overwrite its up's. So quantized experts are loaded here.
"""

import torch

import gemm_router as gr
from gemm_router_checkpoints.schemes import Scheme
from gemm_router_serving.entries import (
    Entry,
    Share,
    has_row_scales,
    make_up,
    plan_entries,
    read_weight,
)

_E8M0 = torch.float8_e8m0fnu


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _typed(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor, if a copy into `dtype` keeps its meaning."""
    if (tensor.dtype, dtype) == (_E8M0, torch.uint8):
        return tensor.view(dtype)
    floats = _is_wide_float(dtype) and (_is_wide_float(tensor.dtype) or tensor.dtype == _E8M0)
    indices = name.endswith(("g_idx", "shape")) and tensor.dtype in (torch.int32, torch.int64)
    gr.require(
        tensor.dtype == dtype or floats or indices,
        f"an expert's {name} is {tensor.dtype}, and its config calls for {dtype}",
    )
    return tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Stack:
    """`share` is this rank's part of one expert, and `whole` is one projection as it is stored."""

    def __init__(
        self,
        scheme: Scheme,
        experts: int,
        share: Share,
        whole: Share,
        dtype: torch.dtype,
        g_idx: str | None,
        bias: str | None,
    ) -> None:
        self._scheme, self._experts, self._share = scheme, experts, share
        self.weight_entries = plan_entries(scheme, share, dtype, g_idx)
        self._whole = plan_entries(scheme, whole, dtype, g_idx)
        self._entries = dict(self.weight_entries)
        if bias:
            self._entries[bias] = Entry((share.n,), dtype, 0)
            self._whole[bias] = Entry((whole.n,), dtype, 0)
        self._by_row: bool | None = None
        self._arrived: set[tuple[str, int, int]] = set()  # entries, with expert and projection

    def empty(self, name: str) -> torch.Tensor:
        """The tensor to load an entry of every expert into."""
        entry = self._entries[name]
        shape = (self._experts, *[len(self._share.rows)] * entry.each, *entry.shape)
        return torch.full(shape, entry.fill, dtype=entry.dtype)

    def load(
        self, name: str, into: torch.Tensor, tensor: torch.Tensor, place: tuple[int, int, int]
    ) -> None:
        """Copy this rank's part. `place` has the local expert, the projection and the rank."""
        (expert, projection, rank), entry = place, self._entries[name]
        shape, count = self._whole[name].shape, len(self._share.rows)
        gr.require(
            _squeezed(tensor.shape) == _squeezed(shape),
            f"an expert's {name} has shape {list(tensor.shape)}, and its config calls for "
            f"{list(shape)}",
        )
        tensor, target = _typed(name, tensor, entry.dtype).reshape(shape), into[expert]
        if entry.each:
            target = target[projection]
        elif entry.n_dim is not None:
            target = target.chunk(count, entry.n_dim)[projection]
        for dim, size in enumerate(target.shape):
            if size != shape[dim]:
                tensor = tensor.narrow(dim, rank * size, size)
        target.copy_(tensor)
        if not into.is_meta:  # vLLM's reload first counts the values, in a dry run
            self._arrived.add((name, expert, projection))

    def load_all(self, name: str, into: torch.Tensor, tensor: torch.Tensor) -> None:
        """Copy an entry of every expert, which the model has cut. The last rank's may be short."""
        gr.require(
            tensor.dim() == into.dim()
            and len(tensor) == len(into)
            and all(size <= room for size, room in zip(tensor.shape, into.shape, strict=True)),
            f"its {name} has shape {list(tensor.shape)}, and its config calls for "
            f"{list(into.shape)}",
        )
        if tensor.shape != into.shape:
            into.zero_()
        into[tuple(map(slice, tensor.shape))].copy_(_typed(name, tensor, into.dtype))
        if not into.is_meta:
            self._arrived |= self._all_of(name)

    def _all_of(self, name: str) -> set[tuple[str, int, int]]:
        projections = range(len(self._share.rows))
        return {(name, expert, one) for expert in range(self._experts) for one in projections}

    def read(self, loaded: dict[str, torch.Tensor], dummy: bool) -> gr.QTensor:
        """The stacked weight, once every tensor has arrived. `loaded` has `weight_entries`."""
        scheme, entries, is_first = self._scheme, dict(self.weight_entries), self._by_row is None
        arrived, self._arrived = self._arrived, set()
        for name, entry in self._entries.items():
            if dummy and is_first:
                if name in loaded:
                    make_up(name, entry, loaded[name], scheme.act_order)
            elif absent := self._all_of(name) - arrived:
                only_checked = name.endswith("g_idx") and not scheme.act_order
                gr.require(
                    only_checked or name == "weight_shape",
                    f"its {name} is missing from expert {min(absent)[1]} of this rank",
                )
                if only_checked:
                    del entries[name]
        # Dummy scales are all equal, and those of the real weights that follow will not be.
        by_row = dummy and len(self._share.rows) > 1 if is_first else bool(self._by_row)
        weight = read_weight(entries, loaded, scheme, self._share, by_row)
        if is_first:
            self._by_row = has_row_scales(weight)
        return weight
