"""What some checkpoints do to a layer's input, having folded its inverse into the weight."""

from typing import Any

from torch import nn

import gemm_router as gr
from gemm_router_transformers import hadamard
from gemm_router_transformers.stored import StoredWeights

COLUMN_SCALE = "pre_quant_scale"
_ROTATED = "mlp.down_proj"


def _scale_columns(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *rest = args
    return (x * layer.pre_quant_scale).to(x.dtype), *rest


def _rotate(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *rest = args
    outer, inner = layer.hadamard_outer.float(), layer.hadamard_inner.float()
    grid = x.float().unflatten(-1, (len(outer), len(inner))) * x.shape[-1] ** -0.5
    return (outer @ (grid @ inner)).flatten(-2).to(x.dtype), *rest


def transform_inputs(model: Any, checkpoint: StoredWeights) -> None:
    """Hook the layers of a converted model. Only the scales are saved with it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    rotated = [name for name in modules if checkpoint.rotated and name.endswith(_ROTATED)]
    if checkpoint.rotated and not rotated:
        raise checkpoint.refusal(f"its config has a rotation, and the model has no {_ROTATED}")
    for name in (*checkpoint.column_scales, *rotated):
        layer = modules.get(name)
        if not isinstance(layer, nn.Linear):
            raise checkpoint.refusal("its input is transformed, and it is no nn.Linear", name)
        device, width = layer.weight.device, layer.in_features
        if name in rotated:
            try:
                outer, inner = hadamard.factors(width)
            except gr.Unsupported as reason:
                raise checkpoint.refusal(str(reason), name) from None
            layer.register_buffer("hadamard_outer", outer.to(device), persistent=False)
            layer.register_buffer("hadamard_inner", inner.to(device), persistent=False)
            layer.register_forward_pre_hook(_rotate)
            continue
        scale = checkpoint.column_scales[name]
        if scale.numel() != width or not scale.is_floating_point() or not scale.isfinite().all():
            raise checkpoint.refusal(f"its {COLUMN_SCALE} is not {width} finite floats", name)
        layer.register_buffer(COLUMN_SCALE, scale.flatten().to(device))
        layer.register_forward_pre_hook(_scale_columns)
