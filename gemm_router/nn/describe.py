"""`describe`: a table of a model's layers, and who runs each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from gemm_router.errors import InvalidRequest
from gemm_router.nn.linear import Linear
from gemm_router.ops.explain import Explanation, explain_call
from gemm_router.ops.pack import check_rows, typical_call
from gemm_router.quant.qtensor import QTensor, unwrapped
from gemm_router.spec.formats import DENSE_NAMES


class Layer(NamedTuple):
    """One weight. `backend` and `tactic` are None where the router does not run it."""

    name: str
    shape: tuple[int, ...]
    format: str
    layout: str
    backend: str | None
    tactic: str | None
    why: str


class Layers(tuple[Layer, ...]):
    """A model's layers, in order. Print it."""

    def __str__(self) -> str:
        rows = [("Layer", "Shape", "Format", "Layout", "Runs on", "Why")]
        for name, shape, format, layout, backend, tactic, why in self:
            runner = f"{backend}/{tactic}" if backend else "-"
            rows.append((name or "(model)", "×".join(map(str, shape)), format, layout, runner, why))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _why(found: Explanation) -> str:
    if found.backend is None:
        reasons = found.rejected | found.excluded | {r.backend: r.note for r in found.ranking}
        return "; ".join(f"{name}: {reason}" for name, reason in reasons.items()) or "it is empty"
    mine = next(r for r in found.ranking if (r.backend, r.tactic) == (found.backend, found.tactic))
    rival = next((r for r in found.ranking if r.backend != found.backend), None)
    if found.source == "pinned" or rival is None:
        return "pinned" if found.source == "pinned" else "no other backend can run it"
    if found.source == "tuned":
        against = f", and {rival.backend} {rival.microseconds:,.1f}" if rival.microseconds else ""
        return f"tuned: it took {mine.microseconds:,.1f} µs{against}"
    if rival.priority > mine.priority:
        return f"{rival.backend} ranks higher, but is {rival.note}"
    return f"priority {mine.priority}, and {rival.backend} has {rival.priority}"


def _routed(name: str, weight: torch.Tensor | QTensor, m: int, **options: object) -> Layer:
    held = unwrapped(weight) if isinstance(weight, QTensor) else QTensor._dense(weight)
    found = explain_call(typical_call(held, m, **options))
    kind = (tuple(held.shape), held.format, str(held.layout))
    return Layer(name, *kind, found.backend, found.tactic, _why(found))


def _layers(name: str, module: nn.Module, m: int) -> Iterator[Layer]:
    own = vars(module) | module._parameters
    if isinstance(module, Linear):
        yield _routed(name, module.weight, m, bias=module.bias, **module._options._asdict())
    elif held := {key: v for key, v in own.items() if isinstance(v, QTensor)}:
        yield from (_routed(f"{name}.{key}".lstrip("."), q, m) for key, q in held.items())
    elif isinstance(module, nn.Linear) and ("weight" in own or module._modules):
        # One that holds nothing is a name for part of a fused layer.
        weight = module.weight
        format = DENSE_NAMES.get(weight.dtype, str(weight.dtype))
        yield Layer(name, tuple(weight.shape), format, "plain", None, None, "it is not converted")


def describe(model: nn.Module, m: int = 1) -> Layers:
    """Each linear layer's shape and format, and who would run `m` rows of it and why.

    It lists `gr.Linear`s, other modules' `QTensor`s, and `nn.Linear`s that were not converted. It
    runs nothing. Under a quantized weight it supposes bfloat16 rows, unless the scales or the bias
    are float16.
    """
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"describe takes an nn.Module, got {type(model).__name__}")
    check_rows(m)
    return Layers(one for name, module in model.named_modules() for one in _layers(name, module, m))
