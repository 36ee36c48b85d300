"""`moe`: a whole layer of experts, as two grouped products between a sort and a sum."""

from collections.abc import Collection
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.ops import moe_op, moe_training, slots
from gemm_router.ops.gradients import needs_arithmetic
from gemm_router.ops.library import to_parts
from gemm_router.ops.route import route
from gemm_router.quant.qtensor import QTensor, unwrapped
from gemm_router.routing.call.validate import check_columns, freed, make_options
from gemm_router.routing.dispatch import moe as joined
from gemm_router.routing.dispatch.run import is_bare
from gemm_router.routing.key import is_freed
from gemm_router.routing.plan import moe_passes as passes
from gemm_router.spec.activations import DGLU, Activation, output_columns
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE_NAMES
from gemm_router.torch_internals import compiling, exporting, intercepted


def _check(
    x: object, weights: dict[str, object], ids: object, scores: object, activation: Activation
) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in DENSE_NAMES or x.dim() < 1:
        raise InvalidRequest(f"x must be a float tensor of [..., K], got {_told(x)}")
    shapes = []
    for name, weight in weights.items():
        if not isinstance(weight, torch.Tensor | QTensor) or len(weight.shape) != 3:
            raise InvalidRequest(f"{name} must be [E, N, K], got {_told(weight)}")
        shapes.append(list(weight.shape))
    (experts, n, k), down = shapes
    if isinstance(activation, DGLU):
        raise InvalidRequest(f"moe is a forward layer, and cannot take {activation!r}")
    check_columns(activation, n)
    if k != x.shape[-1] or down[0] != experts or down[2] != output_columns(activation, n):
        raise InvalidRequest(
            f"x {list(x.shape)}, gate_up {shapes[0]} and down {down} do not chain: with this "
            f"activation x ends in {k}, and down is [{experts}, H, {output_columns(activation, n)}]"
        )
    if (
        not isinstance(ids, torch.Tensor)
        or ids.dtype not in (torch.int32, torch.int64)
        or (ids.dim(), ids.shape[:-1], ids.device) != (x.dim(), x.shape[:-1], x.device)
    ):
        raise InvalidRequest(
            f"topk_ids must be int32 or int64, with a row for each of x's, got {_told(ids)}"
        )
    if (
        not isinstance(scores, torch.Tensor)
        or scores.dtype not in DENSE_NAMES
        or (scores.shape, scores.device) != (ids.shape, ids.device)
    ):
        raise InvalidRequest(f"topk_weights must be floats shaped as topk_ids, got {_told(scores)}")


def _is_plain(value: Any) -> bool:
    """Whether a raw pointer may stand for it, with no gradient to lose."""
    return value is None or (is_bare(value) and (type(value) is QTensor or not value.is_neg()))


def _is_one_op(x: torch.Tensor, operands: tuple[Any, ...]) -> bool:
    """That op has no derivatives and no casts, and an exported graph may be asked for either."""
    if not x.is_cpu or exporting() or torch.is_autocast_enabled("cpu"):
        return False
    return not needs_arithmetic(
        [part for t in operands if t is not None for part in to_parts(t)[0]]
    )


def _told(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, QTensor) else type(value).__name__


def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor | QTensor,
    down: torch.Tensor | QTensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    activation: Activation,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    act_quant: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: str | Collection[str] | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of `down(activation(gate_up(x)))` over its experts.

    `x` is `[..., K]`, `gate_up` is `[E, N, K]` and `down` is `[E, H, I]`, where the activation
    makes I columns of N. `topk_ids` and `topk_weights` are `[..., top_k]`. Ids are local, and one
    outside `0..E-1` is skipped, whatever its weight. Weights multiply after `down` and its bias,
    and are not renormalised. `act_quant` applies to both products. Nothing synchronises.
    """
    options = make_options(activation, act_quant, out_dtype, backend)
    gate_up, down = unwrapped(gate_up), unwrapped(down)
    request = None
    if not compiling() and out is None and type(x) is torch.Tensor and x.is_cpu:
        (first, first_record), (second, second_record) = to_parts(gate_up), to_parts(down)
        flattened = topk_weights, gate_up_bias, down_bias, *first, *second
        request = x, topk_ids, flattened, (options, first_record, second_record)
        if (repeated := joined.hit(*request)) is not None:
            return repeated
    _check(x, {"gate_up": gate_up, "down": down}, topk_ids, topk_weights, activation)
    experts, width, top_k = down.shape[0], down.shape[1], topk_ids.shape[-1]
    shape = (*x.shape[:-1], width)
    if out is not None:
        dtypes = [out_dtype] if out_dtype else list(DENSE_NAMES)
        if (
            not isinstance(out, torch.Tensor)
            or (out.shape, out.device) != (shape, x.device)
            or out.dtype not in dtypes
        ):
            raise InvalidRequest(
                f"out must be {dtypes[0]} {list(shape)} on {x.device}, got {_told(out)}"
            )

    tokens, ids, scores, flat = x, topk_ids, topk_weights, x.dim() == 2
    if not flat:  # a view takes as long as a small product does, so the usual call makes none
        tokens = x.flatten(0, -2) if x.dim() > 1 else x[None]
        ids, scores = (t.reshape(tokens.shape[0], top_k) for t in (ids, scores))
    operands = (x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias, out)
    direct = not intercepted() and all(map(_is_plain, operands))
    trains = not direct and moe_training.applies(operands, options)
    if trains or (compiling() and _is_one_op(x, operands)):
        options = options._replace(out_dtype=out_dtype or getattr(out, "dtype", None))
        layers = (gate_up, gate_up_bias), (down, down_bias)
        layer = moe_training.layer if trains else moe_op.layer
        total = layer(tokens, *layers, ids, scores, options).view(shape)
        return total if out is None else out.copy_(total)
    for name, t in (("x", x), ("topk_ids", ids), ("topk_weights", scores), ("out", out)):
        if direct and t is not None and is_freed(t):
            raise freed(name)
    sort = passes.sort if direct else slots.sort
    rows, offsets, scales, places = sort(tokens, ids, scores, experts)

    shared: dict[str, Any] = {"offsets": offsets, "act_quant": act_quant, "backend": backend}
    hidden = route(rows, gate_up, gate_up_bias, activation=activation, **shared)
    dtype = out_dtype or (hidden.dtype if out is None else out.dtype)
    # An accelerator's time goes by bytes, so there each expert's result is rounded, as in eager.
    kept = dtype if dtype == hidden.dtype and not x.is_cpu else torch.float32
    y = route(hidden, down, down_bias, row_scale=scales, out_dtype=kept, **shared)
    if direct:
        total = x.new_empty(shape, dtype=dtype)
        passes.add(total if flat else total.view(tokens.shape[0], width), y, places, experts)
        if request:
            for_up = Extras(gate_up_bias, 1.0, offsets), options._replace(out_dtype=None)
            plain = options._replace(activation=None, out_dtype=kept)
            for_down = Extras(down_bias, 1.0, offsets, scales), plain
            joined.remember(request, [(rows, gate_up, *for_up), (hidden, down, *for_down)], total)
    else:
        total = slots.add(y, places, experts, dtype).view(shape)
    return total if out is None else out.copy_(total)


moe_op.register(moe)
