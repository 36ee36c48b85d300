"""An embedding that reads its rows from a `QTensor`, which a tied output layer may share."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn

import gemm_router as gr
from gemm_router import kit
from gemm_router_transformers import recognition

State = dict[str, Any]


class Embedding(nn.Embedding):
    """Only the rows that are looked up are decoded, into `dtype`.

    A `gr.Linear` knows how to move, save and load a `QTensor`, so `_holder` does those. It is the
    output layer, if that is tied to this one. It is not a child, so that it has one name at most.
    """

    dtype: torch.dtype
    _holder: gr.Linear
    _twin: Any = None
    _stock: type[nn.Embedding] = nn.Embedding

    @property
    def weight(self) -> Any:
        """The holder's, unless another has been assigned."""
        # Dynamo fails at a module with a `QTensor` parameter that it has seen in another module,
        # so it is shown a second object with the same attributes.
        if torch.compiler.is_dynamo_compiling() and self._twin is not None:
            return self._twin
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return self._parameters["weight"]

    @weight.setter
    def weight(self, value: Any) -> None:
        raise TypeError(f"an embedding's weight must be a parameter, got {type(value).__name__}")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            twin = None
            if isinstance(value, gr.QTensor):
                twin = type(value)(value)  # type: ignore[call-arg, arg-type]
                twin.__dict__ = value.__dict__
            vars(self)["_twin"] = twin

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows that `input` numbers."""
        weight = self.weight
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            weight = self._holder.weight  # in place of each parameter there is a dense fake
        if isinstance(weight, gr.QTensor):
            return kit.take_rows(weight, input, self.dtype)
        return super().forward(input)

    def _check_holder(self) -> None:
        """Assigning to either weight unties the two."""
        if self.weight is not self._holder.weight:
            vars(self)["_holder"] = gr.Linear(self.weight, pack=False)

    @contextlib.contextmanager
    def _split_work(self) -> Iterator[gr.Linear]:
        """Inside, the holder sees to the weight, and `nn.Module`'s methods to the rest."""
        self._check_holder()
        del self.weight
        try:
            yield self._holder
        finally:
            self.weight = self._holder.weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(1, dtype=self.dtype, device=self.weight.device)).dtype
        with self._split_work() as holder:
            holder._apply(fn)
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        with self._split_work() as holder:
            entries = holder.state_dict(prefix=prefix, keep_vars=keep_vars)
            destination.update({key: t for key, t in entries.items() if key != f"{prefix}bias"})
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: State, prefix: str, *rest: Any) -> None:
        mine = {key: t for key, t in state.items() if f"{key}.".startswith(f"{prefix}weight.")}
        others = {key: t for key, t in state.items() if key not in mine}
        with self._split_work() as holder:
            bias = {} if holder.bias is None else {f"{prefix}bias": holder.bias}
            holder._load_from_state_dict(mine | bias, prefix, *rest)
            super()._load_from_state_dict(others, prefix, *rest)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        self._check_holder()
        return _blank, (self._stock,), self.__getstate__() | {"_twin": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.weight = self._holder.weight  # which it may have packed anew


@functools.cache
def _class_for(stock: type[nn.Embedding]) -> type[Embedding]:
    """In it, a subclass's `super().forward(ids)` reaches ours. Gemma's scales that result."""
    if stock is nn.Embedding:
        return Embedding
    return type(stock.__name__, (stock, Embedding), {"_stock": stock, "__module__": __name__})


def _blank(stock: Any) -> Embedding:
    return object.__new__(_class_for(stock))


def require_plain_look_up(module: nn.Embedding) -> None:
    """Refuse an embedding that does more with its weight than `nn.Embedding` reads."""
    recognition.require_unhooked(module)
    gr.require(module.max_norm is None, "it renormalises its weight")
    forward = inspect.unwrap(type(module).forward)
    delegates = forward is nn.Embedding.forward or "super" in forward.__code__.co_names
    gr.require(delegates, f"it is a {type(module).__name__}, which looks rows up its own way")


def routed_embedding(stock: nn.Embedding, holder: gr.Linear) -> Embedding:
    """A copy of `stock` whose weight is the holder's. `stock` is left as it is."""
    new = _blank(type(stock))
    vars(new).update(
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(stock).items()}
    )
    vars(new).update(_holder=holder, dtype=stock.weight.dtype)
    vars(new).pop("weight", None)  # where a checkpoint's empty one waits
    new.weight = holder.weight
    return new


def share_tied_entries(model: nn.Module, state: State, prefix: str, _: object) -> None:
    """A state dict's hook: tied layers get the same tensors, so that those are saved once."""
    first: dict[int, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(weight := module._parameters.get("weight"), gr.QTensor):
            mine = f"{prefix}{name}.weight"
            if (theirs := first.setdefault(id(weight), mine)) != mine:
                for key in [key for key in state if f"{key}.".startswith(f"{mine}.")]:
                    state[key] = state.get(theirs + key.removeprefix(mine), state[key])
