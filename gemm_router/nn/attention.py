"""`nn.MultiheadAttention` with routed projections. The stock class never calls its layers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gemm_router.errors import InvalidRequest
from gemm_router.nn.linear import Linear
from gemm_router.ops.route import route
from gemm_router.spec.formats import DENSE

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _weights(stock: nn.MultiheadAttention) -> list[torch.Tensor]:
    if stock.in_proj_weight is None:
        return [getattr(stock, f"{name}_weight") for name in PROJECTIONS]
    return list(stock.in_proj_weight.chunk(3))


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise InvalidRequest(f"a mask is bool or floating-point, got {mask.dtype}")
    return mask.to(dtype)


class MultiheadAttention(nn.MultiheadAttention):
    """Made by `convert`. Weights that are trained, or tied, stay the parameters that they were.

    Others become the layers `q_proj`, `k_proj` and `v_proj`, since cross-attention needs each by
    itself and a packed weight has no slices. Dense ones are saved under the stock keys.
    """

    def __init__(
        self,
        stock: nn.MultiheadAttention,
        out_proj: Linear,
        layer: Callable[[torch.Tensor], Linear] | None,
    ) -> None:
        vars(self).update({name: copy.copy(value) for name, value in vars(stock).items()})
        self.out_proj = out_proj  # type: ignore[assignment]
        if layer:
            for name, weight in zip(PROJECTIONS, _weights(stock), strict=True):
                setattr(self, name, layer(weight.detach()))
            for name in ("in_proj", *PROJECTIONS):
                self._parameters.pop(f"{name}_weight")
            self.register_state_dict_post_hook(MultiheadAttention._to_stock)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_proj_weight") and "q_proj" in self._modules:
            weights = {f"{one}_weight": getattr(self, one).weight for one in PROJECTIONS}
            if not self._qkv_same_embed_dim:
                return weights.get(name)
            return torch.cat(list(weights.values())) if name == "in_proj_weight" else None
        return super().__getattr__(name)

    def __delattr__(self, name: str) -> None:
        if name == "in_proj_weight" and "q_proj" in self._modules:  # as peft does in every call
            raise InvalidRequest(
                "in_proj_weight has been packed or quantized, and cannot be swapped; attach the "
                "adapter before convert, or give one to q_proj, k_proj and v_proj"
            )
        super().__delattr__(name)

    def _project(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        bias = self.in_proj_bias
        biases = [None] * 3 if bias is None else bias.chunk(3)
        if "q_proj" in self._modules:
            made = [getattr(self, name)(x) for name, x in zip(PROJECTIONS, inputs, strict=True)]
            return [y if b is None else y.add_(b) for y, b in zip(made, biases, strict=True)]
        if self.in_proj_weight is not None and inputs[0] is inputs[1] is inputs[2]:
            return list(route(inputs[0], self.in_proj_weight, bias).chunk(3, -1))
        return [route(*operands) for operands in zip(inputs, _weights(self), biases, strict=True)]

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """What the stock class returns."""
        if is_causal and attn_mask is None:
            raise InvalidRequest("is_causal is only a hint, and needs attn_mask")
        batched, projected = query.dim() == 3, self._project(query, key, value)
        if not batched or not self.batch_first:
            projected = [t.transpose(0, 1) if batched else t[None] for t in projected]
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in projected)
        (batch, heads, length, width), keys = q.shape, k.shape[2]

        causal, mask = is_causal and key_padding_mask is None and not need_weights, None
        if attn_mask is not None and not causal:
            if attn_mask.shape not in ((length, keys), (batch * heads, length, keys)):
                raise InvalidRequest(
                    f"attn_mask is {list(attn_mask.shape)}, and not {[length, keys]} or "
                    f"{[batch * heads, length, keys]}"
                )
            mask = _additive(attn_mask, q.dtype)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
        if key_padding_mask is not None:
            if key_padding_mask.shape != (shape := (batch, keys) if batched else (keys,)):
                got = list(key_padding_mask.shape)
                raise InvalidRequest(f"key_padding_mask is {got}, and not {list(shape)}")
            padding = _additive(key_padding_mask, q.dtype).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * width**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        y = y.permute(2, 0, 1, 3) if batched and not self.batch_first else y.transpose(1, 2)
        return self.out_proj(y.flatten(2) if batched else y[0].flatten(1)), weights

    def _to_stock(self, state: dict[str, Any], prefix: str, _: object) -> None:
        keys = [f"{prefix}{name}.weight" for name in PROJECTIONS]
        if all(key in state and f"{key}.header" not in state for key in keys):
            weights = [state.pop(key) for key in keys]
            if self._qkv_same_embed_dim:
                state[f"{prefix}in_proj_weight"] = torch.cat(weights)
            else:
                state.update(
                    zip((f"{prefix}{n}_weight" for n in PROJECTIONS), weights, strict=True)
                )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if "q_proj" in self._modules:
            joined = state.pop(f"{prefix}in_proj_weight", None)
            for index, name in enumerate(PROJECTIONS):
                own = state.pop(f"{prefix}{name}_weight", None)
                if (weight := own if joined is None else joined.chunk(3)[index]) is not None:
                    state[f"{prefix}{name}.weight"] = weight
        # Release 0.1.0 left attention dense in a quantized model, and saved it so.
        for name, layer in self._modules.items():
            key, old = f"{prefix}{name}.weight", getattr(layer, "weight", None)
            quantized = isinstance(layer, Linear) and getattr(old, "format", "f32") not in DENSE
            if quantized and key in state and state[key].shape == old.shape:  # type: ignore[union-attr]
                layer.weight = layer._packed(state[key].to(old.device, old.dtype, copy=True))  # type: ignore[union-attr, operator]
        super()._load_from_state_dict(state, prefix, *rest)
