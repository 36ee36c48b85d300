"""What the rest of the adapter asks of a quantized checkpoint, whichever kind of file holds it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import gemm_router as gr

AS_STORED = "checkpoint"  # the `act_quant` that leaves each layer's to the checkpoint


class SavedInputs(NamedTuple):
    """What a folder that we saved says of its layers' inputs, beyond one `act_quant` for all."""

    rotated: bool = False
    act_quants: Mapping[str, str] = {}  # by the weight's name


class StoredWeights:
    """The part of a checkpoint that transformers cannot load. Names are those of the model.

    `weights` has the quantized parameters. `dense` has those that this reads though they become
    ordinary parameters, and `shared` those that are not stored, since they are tied to one of
    `weights`. `expanded` says why any that is stored quantized does not stay so. `column_scales`
    multiply the inputs of the layers that they are under, and with `rotated` each `mlp.down_proj`
    takes a Hadamard transform of its input.
    """

    weights: Collection[str] = ()
    dense: Collection[str] = ()
    rotated = False

    def __init__(self, scheme: str) -> None:
        self.scheme = scheme
        self.shared: dict[str, str] = {}
        self.expanded: dict[str, str] = {}
        self.column_scales: dict[str, torch.Tensor] = {}

    def refusal(self, reason: str, layer: str | None = None) -> gr.InvalidRequest:
        """The error for something that cannot be loaded."""
        where = f"{layer.removesuffix('.weight')}: " if layer else ""
        return gr.InvalidRequest(f"{where}{self.scheme} checkpoint: {reason}")

    def claim(self, model: Any, transforms: Sequence[Any]) -> set[str]:
        """Fill the attributes for an empty model.

        Returns the keys that need no loading by transformers, as its loader has them.
        """
        raise NotImplementedError

    def nbytes(self, target: str) -> int:
        """About how much memory one of `weights` will take."""
        raise NotImplementedError

    def read(self, target: str, stock: torch.Tensor, transposed: bool) -> torch.Tensor | gr.QTensor:
        """One of `weights`. `stock` is the empty parameter as `[..., N, K]`, as the result is."""
        raise NotImplementedError

    def read_dense(self, target: str, stock: torch.Tensor, transposed: bool) -> torch.Tensor:
        """One of `dense`, in the shape and dtype of the `stock` parameter."""
        raise NotImplementedError

    def act_quant(self, target: str, weight: gr.QTensor) -> str | None:
        """What its makers round the input to, for one of `weights` that was read as `weight`."""
        return None
