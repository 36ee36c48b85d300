"""A whole expert layer as one op, for compiled inference on a CPU. A hit skips the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from gemm_router.ops.library import from_parts, read_record, to_parts, write_record
from gemm_router.routing.dispatch.moe import hit
from gemm_router.routing.dispatch.run import is_bare
from gemm_router.routing.key import Options
from gemm_router.torch_internals import as_no_view, autocast_off, intercepted, wrap_op

_library = torch.library.Library("gemm_router", "FRAGMENT")
_library.define(
    "moe(Tensor x, Tensor ids, Tensor scores, Tensor? gate_up_bias, Tensor? down_bias, "
    "Tensor[] gate_up, Tensor[] down, SymInt width, str record) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_op = torch.ops.gemm_router.moe.default


def layer(
    x: torch.Tensor,
    first_layer: tuple[Any, Any],
    second_layer: tuple[Any, Any],
    ids: torch.Tensor,
    scores: torch.Tensor,
    options: Options,
) -> torch.Tensor:
    """Each layer is a weight and a bias. Dynamo traces this function."""
    (gate_up, first_bias), (down, second_bias) = first_layer, second_layer
    (first, first_record), (second, second_record) = to_parts(gate_up), to_parts(down)
    record = write_record(options, first_record, second_record)
    result: torch.Tensor = _op(
        x, ids, scores, first_bias, second_bias, first, second, down.shape[1], record
    )
    return result


def _fake(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, width, record = rest
    return x.new_empty((*x.shape[:-1], width), dtype=read_record(record)[0].out_dtype)


def register(eager: Callable[..., torch.Tensor]) -> None:
    """Make `eager`, which is `gr.moe`, the op's kernel."""

    def run(*given: Any) -> torch.Tensor:
        x, ids, scores, first_bias, second_bias, first, second, _, record = given
        options, *records = read_record(record)
        weights = map(from_parts, (first, second), records)
        biases = {"gate_up_bias": first_bias, "down_bias": second_bias}
        return eager(x, *weights, ids, scores, **biases, **options._asdict())

    def below_autograd(*given: Any) -> torch.Tensor:
        with autocast_off(), torch.no_grad():
            return as_no_view(run(*given))

    def shortcut(through_dispatcher: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def moe(*given: Any) -> torch.Tensor:
            x, ids, scores, first_bias, second_bias, first, second, _, record = given
            if type(x) is torch.Tensor:
                operands = scores, first_bias, second_bias, *first, *second
                if (y := hit(x, ids, operands, read_record(record))) is not None:
                    return y
                tensors = [t for t in (x, ids, *operands) if t is not None]
                if not intercepted() and all(map(is_bare, tensors)):
                    return as_no_view(run(*given))
            return through_dispatcher(*given)

        return moe

    wrap_op(_op, shortcut)
    _library.impl("moe", below_autograd, "CompositeExplicitAutograd")
    torch.library.register_fake("gemm_router::moe", _fake, lib=_library)
