"""Tensors with no dense memory of their own, which torch's operations expand as they need them."""

from collections.abc import Callable
from typing import Any

import torch

from gemm_router.spec.problem import dense_strides
from gemm_router.torch_internals import (
    compiling,
    make_wrapper,
    subclasses_off,
    tree_map,
    written_arguments,
)

_Tensor = torch.Tensor
# These read a tensor's memory without going through the dispatcher.
_NEED_MEMORY = (_Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__)


class Expanded(torch.Tensor):
    """Each operation gets `_values()`, and `_store` takes what it wrote, also through a view."""

    def _values(self) -> torch.Tensor:
        raise NotImplementedError

    def _store(self, values: torch.Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_expanded(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode leaves `reshape` and its kin whole, and they only sometimes give a view.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], Expanded):
            return _views(args[0], lambda dense: func(dense, *args[1:], **kwargs))
        copies: dict[int, torch.Tensor] = {}

        def expand(t: Any) -> Any:
            if isinstance(t, Expanded) and id(t) not in copies:
                copies[id(t)] = t._values()
            return copies.get(id(t), t)

        result = func(*tree_map(expand, args), **tree_map(expand, kwargs))
        written = [t for t in written_arguments(func, args, kwargs) if isinstance(t, Expanded)]
        for t in written:
            t._store(copies[id(t)])
        owners = {id(copies[id(t)]): t for t in written}
        return tree_map(lambda t: owners.get(id(t), t), result)


def run_expanded(func: Any, args: Any, kwargs: Any) -> Any:
    """A torch function on arguments of which some are `Expanded`."""
    if compiling() or func in _NEED_MEMORY:
        return func(*[t._values() if isinstance(t, Expanded) else t for t in args], **kwargs)
    with subclasses_off():
        return func(*args, **kwargs)


class _View(Expanded):
    """What `select` makes of its base's values, whenever it is read or written."""

    _of: Expanded
    _select: Callable[[torch.Tensor], torch.Tensor]

    def _values(self) -> torch.Tensor:
        return self._select(self._of._values())

    def _store(self, values: torch.Tensor) -> None:
        whole = self._of._values()
        self._select(whole).copy_(values)
        self._of._store(whole)

    @property
    def data(self) -> Any:
        """Itself. Assigning to it stores the values, since a view has no memory to swap."""
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self._store(values)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._values().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().clone().__reduce_ex__(protocol)


def _views(base: Expanded, select: Callable[[torch.Tensor], Any]) -> Any:
    """One view, or a list of them for `split` and its kin."""
    strides = base.stride() if type(base) is _View else dense_strides(tuple(base.shape))
    shapes = select(torch.empty_strided(base.shape, strides, dtype=base.dtype, device="meta"))

    def view(like: torch.Tensor, of_whole: Callable[[torch.Tensor], torch.Tensor]) -> _View:
        made: _View = make_wrapper(_View, like, base.device)
        made._of, made._select = base, of_whole
        return made

    if isinstance(shapes, torch.Tensor):
        return view(shapes, select)
    return [view(like, lambda t, i=i: select(t)[i]) for i, like in enumerate(shapes)]  # type: ignore[misc]
