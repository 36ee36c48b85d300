"""Builds a tactic, with its passes around it, into one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gemm_router.backend import Kernel
from gemm_router.check.verify import References
from gemm_router.device import runtime
from gemm_router.quant.layouts import swizzle
from gemm_router.quant.qtensor import QTensor, wrap_parts
from gemm_router.registry import registry
from gemm_router.routing.choices import Choice
from gemm_router.routing.key import NO_EXTRAS, Call
from gemm_router.routing.plan.adapt import operand_step
from gemm_router.routing.plan.checking import Check, is_exempt
from gemm_router.routing.plan.first_use import make_ready
from gemm_router.routing.plan.passes import find_pass
from gemm_router.settings import Settings
from gemm_router.spec.epilogue import Extras
from gemm_router.spec.formats import Operand
from gemm_router.spec.problem import Problem


def assemble(choice: Choice, settings: Settings | None = None) -> Kernel:
    """Build the tactic, with its passes around it, as one kernel for `choice.problem`.

    Without `settings` it is the tactic that is under test, so the passes are the definitions.
    """
    problem, inner = choice.problem, choice.inner
    kernel = choice.backend.build(inner, choice.tactic)
    if not callable(kernel):
        raise TypeError(f"build() returned {kernel!r}, not a kernel")
    swizzles = problem.x.quantized and inner.x.layout != problem.x.layout
    if not (choice.passes or swizzles):
        return kernel
    settings = settings or Settings(disable=frozenset(registry.entries()))
    passes = [find_pass(kind, its, settings) for kind, its in choice.passes]
    quantize = passes[0] if choice.quantize_pass else None
    if swizzles:
        quantize = _swizzler(inner.x)
    epilogue = passes[-1] if choice.epilogue_pass else None
    allocates = choice.tactic.allocates
    allocate = runtime(problem.device.type).allocator(
        inner.out_shape, inner.out_dtype, problem.device.torch
    )

    def with_passes(out: torch.Tensor | None, x: Any, weight: Any, extras: Extras) -> object:
        if quantize:
            x = quantize(x, weight, extras)
        if not epilogue:
            return kernel(out, x, weight, extras)
        bare = NO_EXTRAS if extras.offsets is None else Extras(offsets=extras.offsets)
        if allocates:
            product = kernel(None, x, weight, bare)
        else:
            kernel(product := allocate(), x, weight, bare)
        return epilogue(out, product, extras)

    return with_passes if inner.x.shape == problem.x.shape else _in_rows(with_passes, problem)


def _swizzler(target: Operand) -> Callable[..., QTensor]:
    """In place of the quantize pass, for an `x` that arrives quantized with plain scales."""

    def run(x: QTensor, *_: object) -> QTensor:
        parts = dict(x.parts)
        parts["codes"] = parts["codes"].view(*target.shape[:-1], -1)
        parts["scales"] = swizzle(parts["scales"].view(target.scale_shape))
        if (outer := parts.get("global_scale")) is not None and outer.shape != target.global_shape:
            every = outer if outer.numel() == 1 else outer.expand(*x.shape[:-1], 1).contiguous()
            parts["global_scale"] = every.view(target.global_shape)
        return wrap_parts(target, parts)

    return run


def _in_rows(kernel: Kernel, problem: Problem) -> Kernel:
    """Gives a kernel for `[M, K]` the caller's leading dimensions."""
    m, shape = problem.m, problem.out_shape

    def merged(out: torch.Tensor | None, x: Any, weight: Any, extras: Extras) -> object:
        for name, rows in (("row_scale", (m,)), ("residual", (m, -1)), ("saved", (m, -1))):
            if (t := getattr(extras, name)) is not None:
                extras = extras._replace(**{name: t.view(rows)})
        x = x.view(m, -1) if isinstance(x, torch.Tensor) else x
        made: Any = kernel(None if out is None else out.view(m, -1), x, weight, extras)
        return made.view(shape) if out is None else out

    return merged


def ready_product(
    call: Call, choice: Choice, weight: Any, references: References | None = None
) -> Kernel | None:
    """The choice's kernel, checked on the user's weight, or None if it may not run.

    The tuner passes `references`, and so has the whole output compared in float64.
    """
    build = functools.partial(assemble, settings=call.settings)

    def check(kernel: Kernel) -> None:
        if is_exempt(choice):
            return
        step = operand_step(call.weight, choice.problem.weight)
        with torch.no_grad():
            Check(call, choice, kernel, build).run(step(weight) if step else weight, references)

    return make_ready(choice, call.in_force, functools.partial(build, choice), check)
