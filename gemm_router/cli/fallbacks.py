"""Says whether a product would run slowly, and what would cure that."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gemm_router.cli.request import Request
from gemm_router.registry import registry
from gemm_router.routing.call.derive import derive
from gemm_router.routing.choices import Choice
from gemm_router.routing.ranking.layouts import FALLBACK
from gemm_router.routing.ranking.rank import rank
from gemm_router.routing.trust.fallbacks import remedy
from gemm_router.routing.trust.permission import may_run
from gemm_router.spec.formats import ACT_QUANTS, DENSE


def _contest(request: Request, plain: bool) -> tuple[Choice | None, str | None]:
    """The choice that would run, and why a better one would not."""
    call = request.call(plain)
    better = None
    for choice in rank(call, derive(call, request.device)).choices:
        if (permission := may_run(choice, call.in_force)).granted:
            return choice, better
        better = better or f"{choice} is passed over, as it {permission.reason}; {remedy(choice)}"
    return None, None


def _has_kernel(choice: Choice | None) -> bool:
    return choice is not None and choice.standing > FALLBACK and not choice.tactic.caveat


def _changes(request: Request) -> Iterator[tuple[str, Request]]:
    """Options that may bring a real kernel, from the smallest change of the result."""
    if request.dtype != torch.float16:
        format = "f16" if request.format in DENSE else request.format
        yield "--dtype f16", replace(request, dtype=torch.float16, format=format)
    if request.format in DENSE:
        return
    if request.options["act_quant"]:
        yield "no --act-quant", replace(request, options=request.options | {"act_quant": None})
    elif request.format in ACT_QUANTS:
        options = request.options | {"act_quant": request.format}
        yield f"--act-quant {request.format}", replace(request, options=options)
    fresh = replace(request, quantize_options={}, act_order=False)
    for dtype in dict.fromkeys((request.dtype, torch.float16)):
        prefix = "" if dtype == request.dtype else "--dtype f16 and "
        for format in ("int4", "int8"):
            yield f"{prefix}a weight in {format}", replace(fresh, format=format, dtype=dtype)


def _cure(request: Request, plain: bool) -> str:
    device = request.device
    if device.present:
        ideal, _ = _contest(replace(request, device=replace(device, present=False)), plain)
        if ideal and _has_kernel(ideal):
            status = registry.entries()[ideal.entry.name].status(device)
            if not status.available:
                return f"{status.name} has one, but {status.reason}"
    if plain and _has_kernel(packed := _contest(request, False)[0]):
        return f"{packed} takes it once it is packed"
    for change, other in _changes(request):
        if _has_kernel(found := _contest(other, plain)[0]):
            return f"with {change}, {found} takes it"
    return "no backend has one for this device"


def slow_fallback(request: Request, plain: bool) -> str | None:
    """What is slow about it, with the remedy. It is None for a product that has its best kernel."""
    choice, passed_over = _contest(request, plain)
    if choice is None or passed_over:
        return passed_over
    if choice.standing <= FALLBACK:
        return f"{choice} is a slow stand-in for a kernel; {_cure(request, plain)}"
    return choice.tactic.caveat
