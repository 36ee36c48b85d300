"""The opaque op that tracers see, and its twin for `out=`. They route inside, at the real M."""

import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from gemm_router.errors import InvalidRequest
from gemm_router.quant import saving
from gemm_router.quant.layouts import known_layouts
from gemm_router.quant.qtensor import QTensor
from gemm_router.registry import registry
from gemm_router.routing.call.validate import Meaning, check_alpha, make_options, validate
from gemm_router.routing.dispatch.run import dispatch
from gemm_router.routing.key import Call, Options, describe_abstract, make_key
from gemm_router.spec.activations import from_text, to_text
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import DENSE, DENSE_NAMES
from gemm_router.torch_internals import as_no_view, autocast_off

RECORD_VERSION = "1"
_OPERANDS = (
    "Tensor[] x, Tensor[] weight, Tensor? bias, Tensor? alpha_tensor, Tensor? offsets, "
    "Tensor? row_scale, Tensor? residual, Tensor? saved, float alpha, str record"
)
_library = torch.library.Library("gemm_router", "DEF")
_library.define(f"route({_OPERANDS}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.define(f"route_out(Tensor(a!) out, {_OPERANDS}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
_route, _route_out = torch.ops.gemm_router.route.default, torch.ops.gemm_router.route_out.default


def to_parts(t: torch.Tensor | QTensor) -> tuple[list[torch.Tensor], str]:
    """An operand as an op takes it: its tensors, and a record that is empty for a dense one."""
    return (list(t._parts.values()), t._record) if isinstance(t, QTensor) else ([t], "")


def write_record(options: Options, *operands: str) -> str:
    """A call's static options and two operands' records, as an op takes them."""
    fields = [
        RECORD_VERSION,
        to_text(options.activation),
        options.act_quant or "",
        "" if options.out_dtype is None else DENSE_NAMES[options.out_dtype],
        ",".join(sorted(options.backend or ())),
        *operands,
    ]
    return "\n".join(fields)


def call_op(
    x: Any, weight: Any, extras: Extras, options: Options, out: torch.Tensor | None
) -> torch.Tensor:
    """Make the call through torch's dispatcher. Dynamo traces this function."""
    (xs, x_record), (ws, weight_record) = to_parts(x), to_parts(weight)
    bias, alpha, *rest = extras
    tensor, number = (alpha, 1.0) if isinstance(alpha, torch.Tensor) else (None, alpha)
    arguments = (
        xs,
        ws,
        bias,
        tensor,
        *rest,
        number,
        write_record(options, x_record, weight_record),
    )
    if out is None:
        result: torch.Tensor = _route(*arguments)
        return result
    _route_out(out, *arguments)
    return out


@functools.lru_cache(maxsize=1024)
def read_record(record: str) -> tuple[Options, str, str]:
    """The inverse of `write_record`."""
    version, *fields = record.split("\n")
    if version != RECORD_VERSION:
        raise InvalidRequest(f"this graph holds a version {version} record; upgrade gemm-router")
    activation, act_quant, out_dtype, backend, x, weight = fields
    options = make_options(
        from_text(activation), act_quant or None, DENSE.get(out_dtype), backend or None
    )
    return options, x, weight


def from_parts(tensors: Sequence[torch.Tensor], record: str) -> torch.Tensor | QTensor:
    """The inverse of `to_parts`."""
    if not record:
        return tensors[0]
    operand, parts = saving.from_record(record, tensors)
    if operand.layout not in known_layouts:
        known_layouts.update({layout.name: layout for layout in registry.layouts()})
    if operand.layout not in known_layouts:
        raise InvalidRequest(
            f"this graph's weight has layout {operand.layout}, which no backend offers"
        )
    return QTensor(operand, parts, known_layouts[operand.layout])


# A worker process maps the live parts, packed as they are. The tensors of an ordinary pickle are
# temporary, and their shared memory would be gone before the worker had opened it.
ForkingPickler.register(QTensor, lambda q: (from_parts, to_parts(q)))


def unflatten(
    xs: Any, ws: Any, bias: Any, tensor: Any, *rest: Any
) -> tuple[Any, Any, Extras, Options]:
    """The call that the op's arguments stand for."""
    *others, number, record = rest
    options, x, weight = read_record(record)
    extras = Extras(bias, float(number) if tensor is None else tensor, *others)
    return from_parts(xs, x), from_parts(ws, weight), extras, options


def meaning_of(arguments: Sequence[Any], out: torch.Tensor | None = None) -> Meaning:
    """What the op's arguments ask for, once they are validated."""
    return validate(Call.of(make_key(*unflatten(*arguments), out, describe_abstract)))


def _run(out: torch.Tensor | None, *arguments: Any) -> torch.Tensor:
    check_alpha(arguments[-2])
    with autocast_off(), torch.no_grad():
        result = dispatch(*unflatten(*arguments), out, below_op=True)
    assert result is not None
    return as_no_view(result) if out is None else result


def _run_out(out: torch.Tensor, *arguments: Any) -> None:
    _run(out, *arguments)


def _fake(*arguments: Any) -> torch.Tensor:
    meaning = meaning_of(arguments)
    out: torch.Tensor = arguments[0][0].new_empty(meaning.out_shape, dtype=meaning.out_dtype)
    return out


def _fake_out(out: torch.Tensor, *arguments: Any) -> None:
    meaning_of(arguments, out)


def _register(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemm_router::{name}", fake, lib=_library)


_register("route", functools.partial(_run, None), _fake)
_register("route_out", _run_out, _fake_out)
