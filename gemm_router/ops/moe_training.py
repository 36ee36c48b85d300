"""`moe` where gradients are needed. The product back through `down` fuses `DGLU`."""

from collections.abc import Sequence
from typing import Any

import torch

from gemm_router.ops import functions
from gemm_router.ops.gradients import needs_grad
from gemm_router.ops.route import autocast, check_types, run
from gemm_router.routing.key import Options
from gemm_router.settings import current
from gemm_router.spec.activations import GLU
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.experts import sort_slots
from gemm_router.torch_internals import autocast_off, compiling, intercepted

Layer = tuple[Any, torch.Tensor | None]  # a weight and its bias


def applies(operands: Sequence[Any], options: Options) -> bool:
    """Whether to use `layer`. Anywhere else, `moe`'s usual steps have derivatives of their own."""
    if compiling() or options.act_quant or not needs_grad(operands) or current().batch_invariant:
        return False
    with autocast_off():
        return not intercepted()


def layer(
    x: torch.Tensor,
    gate_up: Layer,
    down: Layer,
    ids: torch.Tensor,
    scores: torch.Tensor,
    options: Options,
) -> torch.Tensor:
    """`moe`, for checked operands of two dimensions."""
    (first, first_bias), (second, second_bias) = gate_up, down
    experts, width, _ = second.shape
    rows, offsets, _, places = sort_slots(x, ids, scores, experts)
    glu = options.activation if isinstance(options.activation, GLU) else None
    inner = options._replace(activation=None if glu else options.activation, out_dtype=None)
    hidden = run(rows, first, Extras(first_bias, offsets=offsets), inner, None)

    dtype = options.out_dtype or hidden.dtype
    kept = dtype if dtype == hidden.dtype else torch.float32
    extras = Extras(second_bias, offsets=offsets)
    check_types(hidden, second, extras, None)
    call = autocast(hidden, second, extras, inner._replace(activation=None, out_dtype=kept), None)
    with autocast_off():
        y = functions.product(*call, glu).index_select(0, places.flatten())
        scores = scores.masked_fill((ids < 0) | (ids >= experts), 0).to(kept)
        return (y.view(*ids.shape, width) * scores.unsqueeze(-1)).sum(1).to(dtype)
