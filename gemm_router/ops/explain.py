"""`explain`: what `route` would choose, and why."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from gemm_router.device import Device, probe
from gemm_router.ops.route import autocast, check_types, read_alpha, route
from gemm_router.quant.qtensor import QTensor, unwrapped
from gemm_router.registry import registry
from gemm_router.routing.call.derive import derive
from gemm_router.routing.call.validate import make_options
from gemm_router.routing.choices import Choice, offers
from gemm_router.routing.key import NO_EXTRAS, Call, describe, describe_abstract, make_key
from gemm_router.routing.plan.checking import is_exempt
from gemm_router.routing.plan.passes import suppliers
from gemm_router.routing.plan.plan import is_empty
from gemm_router.routing.ranking.layouts import as_packed
from gemm_router.routing.ranking.rank import excluded, rank
from gemm_router.routing.ranking.tuned import timing_of
from gemm_router.routing.trust import history
from gemm_router.routing.trust.permission import may_run
from gemm_router.routing.trust.verdicts import PASSES, Trial, stored_verdict
from gemm_router.spec.problem import Problem

Source = Literal["pinned", "tuned", "priority"]
_SIGNATURE = inspect.signature(route)


class Ranked(NamedTuple):
    """One eligible tactic. `note` says what stands between it and running.

    `microseconds` is its time when it was tuned, with cold weights.
    """

    backend: str
    tactic: str
    priority: int
    note: str
    microseconds: float | None = None

    def __str__(self) -> str:
        time = "" if self.microseconds is None else f"{self.microseconds:,.1f} µs, "
        return f"{time}priority {self.priority}, {self.note}"


@dataclass(frozen=True)
class Explanation:
    """The router's choice for one call. Print it.

    `backend` and `tactic` are None if nothing can run the call, or if it is empty. `source` is
    `pinned` where the user's list holds one backend, whose tactics may still have been tuned.
    `rejected` gives the reason of each backend that cannot run the call, and `excluded` of each
    that the list or the settings leave out. `refused` gives the reason of each tactic, as
    `backend/tactic`, that cannot run the call although its backend can.
    """

    problem: Problem
    backend: str | None
    tactic: str | None
    source: Source
    ranking: tuple[Ranked, ...]
    rejected: dict[str, str]
    excluded: dict[str, str]
    refused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.backend:
            how = "by priority" if self.source == "priority" else self.source
            verdict = f"runs on {self.backend}/{self.tactic}, {how}"
        else:
            verdict = "is empty, so no backend runs" if is_empty(self.problem) else "has no backend"
        rows = [(f"{r.backend}/{r.tactic}", str(r)) for r in self.ranking]
        rows += [(name, f"cannot: {why}") for name, why in (self.refused | self.rejected).items()]
        rows += [(name, f"left out: {reason}") for name, reason in self.excluded.items()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(
            [str(self.problem), verdict, *(f"  {name:{width}}  {text}" for name, text in rows)]
        )


def _look(t: Any) -> Any:
    """Fake tensors describe hardware that is not here, and have no address."""
    first = next(iter(t.parts.values())) if isinstance(t, QTensor) else t
    return (
        describe(t) if type(first) in (torch.Tensor, torch.nn.Parameter) else describe_abstract(t)
    )


def call_of(*args: Any, **kwargs: Any) -> Call:
    """The key that `route` would make of these arguments."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments | {"alpha": read_alpha(bound.arguments["alpha"])}
    x, weight, out = unwrapped(given["x"]), unwrapped(given["weight"]), given["out"]
    extras = NO_EXTRAS._replace(**{name: given[name] for name in NO_EXTRAS._asdict()})
    options = make_options(
        given["activation"], given["act_quant"], given["out_dtype"], given["backend"]
    )
    check_types(x, weight, extras, out)
    return Call.of(make_key(*autocast(x, weight, extras, options, out), out, _look))


def _note(call: Call, choice: Choice) -> str:
    permission = may_run(choice, call.in_force)
    passes = [
        name
        for name, used in (("quantize", choice.quantize_pass), ("epilogue", choice.epilogue_pass))
        if used
    ]
    notes = [f"with the {name} pass" for name in passes]
    if not choice.tactic.ready:
        notes.append("not built")
    if permission.unproven:
        notes.append("unproven")
    state = "checked" if history.is_checked(choice) else "not checked yet"
    if is_exempt(choice):
        state = "needs no check"
    return ", ".join([*notes, state if permission.granted else "passed over"])


def _faults(call: Call, problem: Problem, choices: list[Choice]) -> dict[str, str]:
    """The tactics that have failed in backends that still rank, and any passes that have."""
    faults = {
        str(choice): permission.reason
        for entry in dict.fromkeys(choice.entry for choice in choices)
        for choice in offers(entry, problem)
        if (permission := may_run(choice, call.in_force)).faulty
    }
    uses_passes = any(choice.passes for choice in choices) or problem.form == "grouped"
    for entry in suppliers(problem.device, call.settings) if uses_passes else ():
        verdict = stored_verdict(Trial(entry, PASSES, problem.device), call.settings)
        if verdict and not verdict.passed:
            faults[f"{entry.name}/{PASSES}"] = f"failed its trial: {verdict.reason}"
    return faults


def explain_call(call: Call, device: Device | None = None) -> Explanation:
    """`explain` for a key. `device` stands in for the tensors' own."""
    problem, names = derive(call, device), call.in_force.backends
    source: Source = "pinned" if names and len(names) == 1 else "priority"
    if is_empty(problem):
        registry.require_known(names or ())
        return Explanation(problem, None, None, source, (), {}, {})
    found = rank(call, problem)
    ranking = tuple(
        Ranked(
            c.entry.name,
            c.tactic.name,
            c.tactic.priority,
            _note(call, c),
            timing.microseconds if (timing := timing_of(c, found.race)) else None,
        )
        for c in found.choices
    )
    best = next((c for c in found if may_run(c, call.in_force).granted), None)
    if source == "priority" and best and best.tuned:
        source = "tuned"
    backend, tactic = (best.entry.name, best.tactic.name) if best else (None, None)
    reasons = found.rejected, excluded(call), found.refused | _faults(call, problem, found.choices)
    return Explanation(problem, backend, tactic, source, ranking, *reasons)


def explain(
    x: torch.Tensor | QTensor,
    weight: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    device: Device | torch.device | str | int | None = None,
    **options: Any,
) -> Explanation:
    """What `route` would do with the same arguments. It builds and runs nothing.

    A tactic that is not checked yet can still be set aside on its first use. With `device`, it
    supposes that the operands were moved there and the weight packed. That may be an architecture
    that is not here, such as `sm_100`: then every library is supposed installed, and every tactic
    built and proven.
    """
    call = call_of(x, weight, bias, **options)
    if device is None:
        return explain_call(call)
    found = probe(device)
    return explain_call(as_packed(call.on(found.torch), found), found)
