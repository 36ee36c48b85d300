"""Joins experts that are stored one by one into the stacks that a stock layer holds."""

from collections.abc import Sequence
from typing import Any

import torch

import gemm_router as gr

_BLOCK_ROWS = 128
Weight = torch.Tensor | gr.QTensor


def stack_entries(each: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Each expert's entries, as those of one stack. They are used up, to free their memory."""
    forms = [{name: (t.shape, t.dtype) for name, t in entries.items()} for entries in each]
    gr.require(all(form == forms[0] for form in forms), "its experts are not all stored alike")
    stacks = {name: torch.stack([entries.pop(name) for entries in each]) for name in forms[0]}
    return {name: t.flatten() if t.numel() == len(each) else t for name, t in stacks.items()}


def stack_weights(each: Sequence[Weight]) -> Weight:
    """The same for experts that were read one by one."""
    quantized = [dict(weight.parts) for weight in each if isinstance(weight, gr.QTensor)]
    formats = {weight.format for weight in each if isinstance(weight, gr.QTensor)}
    if len(quantized) < len(each) or len(formats) > 1:
        return stack_entries([{"values": values_of(weight)} for weight in each])["values"]
    parts: dict[str, Any] = stack_entries(quantized)
    return gr.QTensor.from_parts(formats.pop(), **parts)


def values_of(weight: Weight) -> torch.Tensor:
    """As a dense tensor."""
    return weight.dequantize() if isinstance(weight, gr.QTensor) else weight


def _interleaved(halves: torch.Tensor) -> torch.Tensor:
    """`[E, N, ...]` with the rows of its first half in the even places."""
    return torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)


def join_dense(shards: Sequence[torch.Tensor], interleave: bool) -> torch.Tensor:
    """Stacks of weights or biases, joined along N. `interleave` takes their rows in turn."""
    gr.require(len({shard.shape for shard in shards}) == 1, "its gate and up differ in shape")
    return torch.stack(list(shards), 2).flatten(1, 2) if interleave else torch.cat(list(shards), 1)


def join(shards: Sequence[Weight], interleave: bool) -> Weight:
    """The same for stacks that may be quantized. Every weight keeps its exact value."""
    if len(shards) == 1:
        return shards[0]
    quantized = [shard for shard in shards if isinstance(shard, gr.QTensor)]
    if len(quantized) < len(shards):
        dtype = next(shard.dtype for shard in shards if not isinstance(shard, gr.QTensor))
        return join_dense([values_of(shard).to(dtype) for shard in shards], interleave)
    gr.require(len({shard.shape for shard in shards}) == 1, "its gate and up differ in shape")
    whole = gr.QTensor.cat(quantized)
    if not interleave:
        return whole
    n, parts = whole.shape[1], dict(whole.parts)
    if whole.format == "fp8_block" and parts["scales"].shape[1] != n:
        # A block would now mix gate's rows with up's, so each row takes its block's scale.
        parts["scales"] = parts["scales"].repeat_interleave(_BLOCK_ROWS, 1)[:, :n]
        whole = gr.QTensor.from_parts(
            whole.format, parts["codes"], parts["scales"], input_scale=whole.input_scale
        )
    by_row = {
        name: _interleaved(part)
        for name, part in whole.parts.items()
        if part.dim() == 3 and part.shape[1] == n
    }
    return whole.with_parts(by_row)
