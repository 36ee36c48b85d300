"""Every private name of torch's that the adapter uses. Losing one costs only speed."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import gemm_router as gr


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError):
        changed = f"torch {torch.__version__} has changed Dynamo's {what}"
        text = f"{changed}, so each call takes longer; upgrade gemm-router"
        warnings.warn(text, gr.RouterWarning, stacklevel=1)


def mark_dynamic(t: torch.Tensor, length: int | None) -> None:
    """Let a graph that is traced with `t` serve other batch sizes, and sizes of dim `length`."""
    dims = [0] * (t.dim() > 1 and len(t) > 1) + ([] if length is None else [length])
    with _optional("maybe_mark_dynamic"):
        torch._dynamo.maybe_mark_dynamic(t, dims)


def checked(function: Callable[..., Any], **arguments: Any) -> Callable[..., Any] | None:
    """What Dynamo made of `function` for such arguments, if that is one whole graph.

    It is called with no guards. A model has thousands, and each token's weights push them out of
    the CPU's caches, so checking them takes a fifth of a small model's token.
    """
    with _optional("cache entries"):
        for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__):
            whole = not any(name.startswith("__resume_at") for name in entry.code.co_names)
            if whole and entry.guard_manager.check(arguments):
                return types.FunctionType(entry.code, function.__globals__)
    return None
