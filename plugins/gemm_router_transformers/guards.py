"""Checks a compiled step's guards once for many tokens.

A model has thousands, and each token's weights push them out of the CPU's caches, so checking them
takes a fifth of a small model's token.
"""

import types
from collections.abc import Callable
from typing import Any

import torch


def checked(function: Callable[..., Any], **arguments: Any) -> Callable[..., Any] | None:
    """What Dynamo made of `function` for such arguments, which can be called with no guards.

    It is None if that is not one whole graph, or if torch has changed these private names.
    """
    try:
        for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__):
            whole = not any(name.startswith("__resume_at") for name in entry.code.co_names)
            if whole and entry.guard_manager.check(arguments):
                return types.FunctionType(entry.code, function.__globals__)
    except (AttributeError, TypeError):
        pass
    return None
