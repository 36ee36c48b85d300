"""A static KV cache whose length is a variable of the compiled graph.

transformers' own is as long as the longest text that `generate` may reach. A new length compiles
again, and each token attends over all the unused part. This one stays a few tokens ahead.
"""

from typing import Any

import torch
from transformers import cache_utils

from gemm_router_transformers.dynamo import mark_dynamic

STEP = 64  # tokens; growing copies the cache, and attention reads half a step more than it needs


class GrowingLayer(cache_utils.StaticLayer):  # type: ignore[misc]
    """One layer's keys and values. With a `window`, older tokens are dropped as it grows.

    A graph writes into it in place, and `reserve` must make the room beforehand.
    """

    keys: torch.Tensor
    values: torch.Tensor
    max_cache_len: int

    def __init__(self, window: int | None) -> None:
        super().__init__(max_cache_len=0)
        self.window, self.is_sliding, self.is_croppable = window, window is not None, window is None
        self.first = torch.tensor(0, device="cpu")  # the token that is in place 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Take the shapes and dtypes of these."""
        self.keys, self.values = (self._moved(t[:, :, :0]) for t in (key_states, value_states))
        self.device, self.is_initialized = key_states.device, True

    def _moved(self, kept: torch.Tensor) -> torch.Tensor:
        batch, heads, count, width = kept.shape
        new = kept.new_empty(batch, heads, self.max_cache_len, width)
        new[:, :, :count], new[:, :, count:] = kept, 0
        mark_dynamic(new, 2)
        return new

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens."""
        length, old = int(self.cumulative_length), int(self.first) if self.is_sliding else 0
        first = old if self.window is None else max(old, length - self.window + 1)
        size = ((length + count - first) // STEP + 1) * STEP
        if length + count - old <= self.max_cache_len <= size + STEP:
            return
        self.max_cache_len = size
        self.first.fill_(first)
        if self.is_initialized:
            kept = slice(first - old, length - old)
            self.keys, self.values = (self._moved(t[:, :, kept]) for t in (self.keys, self.values))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append these, and return all the places, used or not."""
        count = key_states.shape[-2]
        if not torch.compiler.is_compiling():
            self.reserve(count)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.cumulative_length - self.first if self.is_sliding else self.cumulative_length
        places = torch.arange(count, device=start.device) + start
        self.cumulative_length.add_(count)
        self.keys.index_copy_(2, places, key_states)
        self.values.index_copy_(2, places, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many places `update` will return, and the token that is in the first."""
        if torch.compiler.is_compiling():
            return self.keys.shape[2], int(self.first) if self.is_sliding else 0
        self.reserve(query_length)
        return self.max_cache_len, int(self.first)

    def get_max_length(self) -> int:
        """There is no limit."""
        return -1

    def reset(self) -> None:
        """Forget every token."""
        super().reset()
        self.first.zero_()


def growing_cache(config: Any) -> Any:
    """A cache for a decoder, or None if it has layers of other than full or sliding attention."""
    cache = cache_utils.StaticCache(config, max_cache_len=2**62)
    for index, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.StaticLayer:
            cache.layers[index] = GrowingLayer(None)
        elif type(layer) is cache_utils.StaticSlidingWindowLayer:
            cache.layers[index] = GrowingLayer(layer.max_cache_len)
        else:
            return None
    return cache
