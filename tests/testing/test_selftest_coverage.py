"""The self-test reaches what real layers run by default, with few enough builds to wait for."""

import collections
import functools

import pytest

import gemm_router as gr
from gemm_router.registry import registry
from gemm_router.routing.call.derive import derive
from gemm_router.routing.choices import offers
from gemm_router.routing.trust.verdicts import Trial
from gemm_router.spec.formats import FORMATS
from gemm_router.testing import Case, all_cases
from gemm_router.testing.coverage import steps
from gemm_router.testing.suite import in_each_layout, passes_of
from gemm_router_triton import passes, products

pytestmark = pytest.mark.all_backends

BLOCKWISE = ("q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "nf4", "fp4")
OPERANDS = [
    *({"dtype": dtype} for dtype in ("bf16", "f16", "f32")),
    *({"format": name, "dtype": dtype} for name in FORMATS for dtype in ("bf16", "f16")),
    *(
        {"format": name, "act_quant": name if f.act_quant else "int8"}
        for name, f in FORMATS.items()
    ),
]
LAYERS = [
    Case(1, 512, 2048, form=form, groups=2, activation=activation, **operands)
    for operands in OPERANDS
    for form in ("plain", "grouped")
    for activation in (None, gr.SwiGLU())
]


@pytest.fixture(autouse=True)
def each_case_is_posed_once(monkeypatch, call=functools.cache(Case.call)):  # noqa: B008
    monkeypatch.setattr(Case, "call", call)
    monkeypatch.setattr(Case, "problem", functools.cache(Case.problem))


def kernel_of(choice):
    return choice.entry.name, Trial.of(choice).name, choice.tactic.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", ["sm_75", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950", "bmg"]
)
def test_every_default_tactic_is_reached(arch):
    device = gr.probe(arch)
    entries = [entry for entry in registry.entries().values() if entry.status(device).available]
    layers = [derive(case.call().on(device.torch), device) for case in LAYERS]
    defaults = {
        kernel_of(choice): str(choice.problem)
        for entry in entries
        for layer in layers
        for m in (1, 48, 512, 1 << 16)
        for problem in in_each_layout(entry, layer.with_rows(m))
        for choice in offers(entry, problem)[:1]
    }
    assert arch != "sm_90" or ("triton", "dense", "m256") in defaults
    reached = {
        kernel_of(choice)
        for entry in entries
        for step in steps(entry, device)
        for choice in step.choices
    }
    assert {kernel: layer for kernel, layer in defaults.items() if kernel not in reached} == {}


@pytest.mark.slow
def test_triton_builds_few_kernels_and_each_pass_meets_every_option():
    device = gr.probe("sm_90")
    found = list(steps(registry.entries()["triton"], device))
    run = [one for step in found for one in step.passes]
    builds = collections.defaultdict(set)
    for c in (c for step in found for c in step.choices):
        builds[c.inner.weight.format].update(products.product(c.inner, c.tactic.config).builds)
    for kind, problem in run:
        if kind in passes.PASSES:
            builds[kind].update(passes.PASSES[kind](problem).builds)
    assert all(len(builds.pop(name)) < 20 for name in BLOCKWISE)
    assert len(set().union(*builds.values())) < 330

    def options(some):
        return {(kind, feature) for kind, problem in some for feature in problem.features}

    every = [one for case in all_cases() for one in passes_of(case.problem(device))]
    assert options(run) == options(every)


def test_shares_add_up_to_the_whole():
    entry, device = registry.entries()["triton"], gr.probe("gfx942")
    shares = [step for i in range(2) for step in steps(entry, device, slice(i, None, 2))]
    assert sorted(shares, key=lambda step: step.number) == list(steps(entry, device))
