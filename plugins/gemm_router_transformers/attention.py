"""Attention on a CPU where torch's kernel is slow: for one token, and under a needless mask.

It is registered under the name "sdpa", in front of transformers' function, and acts only for the
modules that `route_attention` has marked. A name of its own would be wrong: transformers decides by
that name which masks to build, and for any other its continuous batching builds none.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

import gemm_router as gr
from gemm_router import kit

_stock = AttentionInterface()["sdpa"]
_MARK = "_routes_attention"
_LEAST_WORK = 1 << 17  # multiplications in each product; on Zen 1 the two are level at half that
# What models pass along that does not change the result, given the mask.
_IGNORED = frozenset(
    {"is_causal", "position_ids", "sliding_window", "use_cache", "output_hidden_states"}
    | {"output_router_logits", "return_dict", "logits_to_keep", "num_items_in_batch"}
)


def route_attention(model: Any) -> None:
    """Mark the attention modules of a model that generates, if the `cpu` backend would run them."""
    if model.device.type != "cpu" or not model.can_generate() or model.dtype == torch.float64:
        return
    rows, keys = (torch.empty(2, n, 64, dtype=model.dtype, device="cpu") for n in (1, 64))
    if all(gr.explain(rows, weight).backend == "cpu" for weight in (keys, keys.mT)):
        for module in model.modules():
            if getattr(module, "is_causal", False) is True:
                setattr(module, _MARK, True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_route() -> bool:
    """Not where the cache's every length would be tuned, recorded or planned on its own."""
    now = kit.current_settings()
    allowed = "cpu" not in now.disable and (now.backends is None or "cpu" in now.backends)
    return allowed and not (now.tuning or now.record or now.batch_invariant)


def _softmax(scores: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        return scores.softmax(-1)
    # Inductor would compile a float32 sum again once it had more than 4096 terms.
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True, dtype=torch.float64).float()


def _one_token(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """Two batched products, whose rows are the query heads that share a key head."""
    batch, heads, _, width = query.shape
    rows = query.reshape(batch * key.shape[1], -1, width)
    scores = gr.route(rows, key.flatten(0, 1), alpha=scale, out_dtype=torch.float32)
    if mask is None:
        weights = _softmax(scores)
    else:  # the second `where` makes a row that may see nothing zero, as torch's kernel does
        seen = torch.where(mask, scores.view(batch, heads, 1, -1), -torch.inf)
        weights = torch.where(mask, _softmax(seen), 0).view(scores.shape)
    return gr.route(weights.to(value.dtype), value.flatten(0, 1).mT).view(batch, 1, heads, -1)


def _is_known(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, others: dict[str, Any]
) -> bool:
    for name, given in others.items():
        if not (given is None or given is False or name in _IGNORED):
            return False
    return (
        query.is_cpu
        and query.dtype == key.dtype == value.dtype != torch.float64
        and not (query.requires_grad or key.requires_grad or value.requires_grad)
        and not torch.is_autocast_enabled("cpu")
        and (mask is None or (mask.dtype == torch.bool and mask.dim() == 4))
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and query.shape[1] % key.shape[1] == 0
    )


def _pays(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Outside a graph, the extra calls are repaid only where the stock kernel is at its slowest.

    That is in 16 bits, with one row for each head. Under a mask it joins a group's rows itself.
    """
    if torch.compiler.is_compiling():
        return True
    one_row = mask is None or query.shape[1] == key.shape[1]
    return one_row and query.itemsize == 2 and query.numel() * key.shape[2] >= _LEAST_WORK


def _is_only_causal(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Whether it is a prompt with no padding in an empty static cache.

    transformers masks that, and then torch's kernel computes the hidden half too.
    """
    rows, places = query.shape[2], key.shape[2]
    if type(mask) is not torch.Tensor or torch.compiler.is_compiling():
        return False
    if type(rows) is not int:  # `torch.jit.trace` makes sizes tensors, and would keep the answer
        return False
    if not 1 < rows < places or mask.shape[2:] != (rows, places):
        return False
    order = torch.arange(places, dtype=torch.int32, device="cpu")
    return torch.equal(mask, (order <= order[:rows, None]).expand_as(mask))


def attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *rest: Any,
    **others: Any,
) -> Any:
    """What transformers' `sdpa_attention_forward` returns."""
    marked = getattr(module, _MARK, False) and not (rest or dropout)
    known = marked and _is_known(query, key, value, attention_mask, others)
    if known and query.shape[2] == 1 and _pays(query, key, attention_mask) and _may_route():
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return _one_token(query, key, value, attention_mask, scale), None
    if known and _is_only_causal(query, key, attention_mask):
        attention_mask, others["is_causal"] = None, True
    return _stock(module, query, key, value, attention_mask, dropout, scaling, *rest, **others)


AttentionInterface.register("sdpa", attend)
