"""The steps of the backward pass, as ops, so that tracers see no loop over a weight or its groups.

Each also has a definition, which is used where the gradient is itself differentiated or batched.
A batched gradient has only torch's oldest views, and no `mT` or `flatten`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from gemm_router.ops import backward_products as products
from gemm_router.ops.gradients import needs_arithmetic
from gemm_router.ops.library import call_op, from_parts
from gemm_router.quant.qtensor import QTensor
from gemm_router.routing.choices import LAST_RESORT
from gemm_router.routing.key import NO_EXTRAS, Options
from gemm_router.settings import current
from gemm_router.spec.activations import GLU, GeGLU, SwiGLU, from_text
from gemm_router.spec.epilogue import Extras, row_groups
from gemm_router.torch_internals import as_no_view, autocast_off, below_autograd, intercepted

Step = Callable[..., torch.Tensor]
Names = frozenset[str] | None

_library = torch.library.Library("gemm_router", "FRAGMENT")
_aten = torch.ops.aten


def _define(schema: str, run: Step, definition: Step, fake: Step) -> Step:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op: Step = getattr(torch.ops.gemm_router, name).default

    def kernel(*arguments: Any) -> torch.Tensor:
        with autocast_off(), torch.no_grad():
            return as_no_view(run(*arguments))

    def differentiable(*arguments: Any) -> Any:
        flat = [t for given in arguments for t in (given if type(given) is list else [given])]
        if needs_arithmetic([t for t in flat if isinstance(t, torch.Tensor)]):
            return definition(*arguments)
        return below_autograd(op, *arguments)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_router::{name}", fake, lib=_library)
    _library.impl(name, differentiable, "Autograd")
    for key in ("FuncTorchBatchedDecomposition", "Batched"):
        _library.impl(name, definition, key)
    return op


def _options(backends: str) -> Options:
    """A list gains `torch`, since a backend for one format may have no dense product at all."""
    names = frozenset(backends.split(",")) if backends else current().backends
    return Options(backend=names | {LAST_RESORT} if names else None)


def _glu_defined(gradient: torch.Tensor, pre: torch.Tensor, glu: str) -> torch.Tensor:
    dglu: Any = from_text(f"d{glu}")
    return dglu(gradient.float(), pre.float()).to(pre.dtype)  # type: ignore[no-any-return]


def _glu_run(gradient: torch.Tensor, pre: torch.Tensor, text: str) -> torch.Tensor:
    """torch's own derivatives where it has them, written straight into their columns."""
    glu = from_text(text)
    if not isinstance(glu, SwiGLU | GeGLU):
        return _glu_defined(gradient, pre, text).contiguous()
    function, slope, options = _aten.silu, _aten.silu_backward, {}
    if isinstance(glu, GeGLU):
        function, slope, options = _aten.gelu, _aten.gelu_backward, {"approximate": glu.approximate}
    result, runs = pre.new_empty(pre.shape), glu._runs(gradient.shape[-1], 2)
    (gate, up), (by_gate, by_up) = (t.unflatten(-1, runs).unbind(-2) for t in (pre, result))
    gradient = gradient.reshape(gate.shape)
    function.out(gate, **options, out=by_up).mul_(gradient)
    slope.grad_input(torch.mul(gradient, up, out=by_gate), gate, **options, grad_input=by_gate)
    return result


def _dense_call(
    gradient: torch.Tensor, weight: torch.Tensor, offsets: Any, glu: str, pre: Any, backends: str
) -> tuple[Any, Any, Extras, Options]:
    options = _options(backends)._replace(activation=from_text(glu and f"d{glu}"))
    return gradient, weight.mT, Extras(offsets=offsets, saved=pre), options


def _input_defined(gradient: torch.Tensor, parts: Any, record: str, *rest: Any) -> torch.Tensor:
    weight = from_parts(parts, record)
    weight = weight.dequantize(gradient.dtype) if isinstance(weight, QTensor) else weight
    return call_op(*_dense_call(gradient, weight, *rest), None)


def _input_run(gradient: torch.Tensor, parts: Any, record: str, *rest: Any) -> torch.Tensor:
    weight = from_parts(parts, record)
    if not isinstance(weight, QTensor):
        return products.multiply(*_dense_call(gradient, weight, *rest))
    offsets, glu, pre, backends = rest
    by_input = products.through_qtensor(gradient, weight, offsets, _options(backends))
    return _glu_run(by_input, pre, glu) if glu else by_input


def _input_fake(gradient: torch.Tensor, parts: Any, record: str, *rest: Any) -> torch.Tensor:
    _, glu, pre, _ = rest
    k = from_parts(parts, record).shape[-1]
    return gradient.new_empty(pre.shape if glu else (*gradient.shape[:-1], k))


def _weight_defined(
    gradient: torch.Tensor, x: torch.Tensor, offsets: Any, backends: str
) -> torch.Tensor:
    if offsets is None:
        gradient, x = (t.transpose(-1, -2) for t in (gradient, x))
        return call_op(gradient, x, NO_EXTRAS, _options(backends), None)
    group = row_groups(offsets, x.shape[0])[:, None]
    masks = (group == index for index in range(offsets.shape[0]))
    return torch.stack([gradient.where(mine, 0).t() @ x.where(mine, 0) for mine in masks])


def _weight_run(
    gradient: torch.Tensor, x: torch.Tensor, offsets: Any, backends: str
) -> torch.Tensor:
    if offsets is None:
        return products.over_rows(gradient, x, _options(backends))
    return products.over_groups(gradient, x, offsets, _options(backends))


def _weight_fake(gradient: torch.Tensor, x: torch.Tensor, offsets: Any, _: str) -> torch.Tensor:
    stack = x.shape[:-2] if offsets is None else offsets.shape
    return x.new_empty((*stack, gradient.shape[-1], x.shape[-1]))


_glu_op = _define(
    "glu_gradient(Tensor gradient, Tensor pre, str glu) -> Tensor",
    _glu_run,
    _glu_defined,
    lambda gradient, pre, glu: pre.new_empty(pre.shape),
)
_input_op = _define(
    "input_gradient(Tensor gradient, Tensor[] weight, str record, Tensor? offsets, str glu, "
    "Tensor? pre, str backends) -> Tensor",
    _input_run,
    _input_defined,
    _input_fake,
)
_weight_op = _define(
    "weight_gradient(Tensor gradient, Tensor x, Tensor? offsets, str backends) -> Tensor",
    _weight_run,
    _weight_defined,
    _weight_fake,
)


def glu_gradient(gradient: torch.Tensor, pre: torch.Tensor, glu: GLU) -> torch.Tensor:
    """`DGLU` with no product. A tracer sees the definition, which a compiler can fuse."""
    return (_glu_defined if intercepted() else _glu_op)(gradient, pre, glu.text)


def input_gradient(
    gradient: torch.Tensor,
    parts: list[torch.Tensor],
    record: str,
    offsets: torch.Tensor | None,
    glu: GLU | None,
    pre: torch.Tensor | None,
    backends: Names,
) -> torch.Tensor:
    """`gradient @ weight`, and with `glu` the gradient at its input, `pre`."""
    listed = ",".join(sorted(backends or ()))
    return _input_op(gradient, parts, record, offsets, glu.text if glu else "", pre, listed)


def weight_gradient(
    gradient: torch.Tensor,
    x: torch.Tensor,
    offsets: torch.Tensor | None,
    stacked: bool,
    backends: Names,
) -> torch.Tensor:
    """`gradient.T @ x`, over each matrix's rows if the weight is `stacked`, and else over all."""
    if not stacked:
        m = math.prod(x.shape[:-1])
        gradient, x = (t.reshape(m, t.shape[-1]) for t in (gradient, x))
    return _weight_op(gradient, x, offsets, ",".join(sorted(backends or ())))
