"""The code that `torch` has for each GPU: its values on CPU tensors, and its calls on fake ones."""

import collections
import functools

import pytest
import torch

import gemm_router as gr
from asking import Rules, quantized
from gemm_router.routing.plan.products import assemble
from gemm_router.testing import Case, suite
from gemm_router.testing.cases import all_cases, random_cases
from gemm_router_hipblaslt.layout import FNUZ
from gemm_router_torch import expanded
from gemm_router_torch.rules import TorchBackend
from tests.backends.torch.fake_devices import cached, fake_operands, faking
from tests.backends.torch.torch_cases import own_cases
from tests.backends.torch.torch_doubles import playing

pytestmark = pytest.mark.all_backends

COMMON = {"native", "expanded", "gathered"}
CUDA = COMMON | {"addmm_activation", "int_mm"}
TACTICS = {
    "sm_75": CUDA,
    "sm_90": CUDA | {"int4pack_mm", "scaled_mm", "grouped_mm", "scaled_grouped_mm"},
    "sm_100": CUDA | {"int4pack_mm", "scaled_mm", "grouped_mm"},
    "gfx942": CUDA | {"int4pack_mm", "scaled_mm"},
    "gfx950": CUDA | {"int4pack_mm", "scaled_mm"},
    "bmg": COMMON | {"int4pack_mm", "int8pack_mm", "int_mm", "scaled_mm"},
    "mps": COMMON | {"int4pack_mm", "int8pack_mm"},
}


class WithFnuz(TorchBackend):
    layouts = (*TorchBackend.layouts, FNUZ)


def real_choices(case, device):
    found = suite.choices(Rules(WithFnuz).entry(), case, device)
    return [choice for choice in found if choice.tactic.name not in ("emulated", "widened")]


@functools.cache
def cases(name):
    """Most of the code is the same everywhere, so two devices get the whole suite."""
    whole = [*all_cases(), *random_cases(2, 60)] if name in ("sm_90", "mps") else []
    return [*own_cases(), *whole]


@pytest.fixture(scope="module")
def plain_samples():
    """Every device gets the same operands in the plain layout, so they are made once."""
    return suite.shared_samples()


def cpu_scales_by_row():
    ones = torch.ones(16, 16).to(torch.float8_e4m3fn)
    torch._scaled_mm(ones, ones.T, torch.ones(16, 1), torch.ones(1, 16), out_dtype=torch.bfloat16)


def fake_bmm_widens():
    with faking(device := gr.probe("sm_90")):
        stack = torch.empty(2, 8, 8, dtype=torch.float16, device=device.torch)
        torch.bmm(stack, stack, torch.float32, out=stack.float())


def needs(probe, what):
    """Older torches lack what stands in for a GPU here. They do have the GPU's own kernel."""
    try:
        probe()
    except RuntimeError:
        if torch.__version__ >= "2.13":
            raise
        pytest.skip(f"torch {torch.__version__} has no {what}")


@pytest.mark.slow
@pytest.mark.parametrize("name", TACTICS)
def test_conformance_on_cpu_tensors(name, monkeypatch, plain_samples):
    if "scaled_mm" in TACTICS[name]:
        needs(cpu_scales_by_row, "row-wise _scaled_mm on the CPU")
    monkeypatch.setattr(expanded, "_DEVICE_VALUES", 1 << 14)  # several slices
    ran, wrong = collections.Counter(), []
    with playing(name, monkeypatch):
        for case in cases(name):
            samples = suite.shared_samples(plain_samples)
            for choice in real_choices(case, "cpu"):
                try:
                    ran[choice.tactic.name] += suite.run_choice(choice, samples)
                except (AssertionError, RuntimeError) as error:
                    wrong.append(f"{choice} on {choice.problem.weight.layout}, {case}: {error}")
    assert not wrong, "\n".join(wrong)
    assert set(+ran) == TACTICS[name]


# Each runs many ops, and is given the same weight by every epilogue and by most devices.
DECODERS = {name: cached(getattr(expanded, name)) for name in ("plain_rows", "decode")}


def run_on_fakes(choice, operands):
    problem, kernel = choice.problem, assemble(choice)
    form = (problem.out_shape, problem.out_dtype)
    if choice.allocates:
        made = kernel(None, *operands)
        assert (made.shape, made.dtype) == form
    # `_scaled_mm` has no fake for `out=`, and its CPU kernel covers that.
    if not (
        choice.allocates and (choice.tactic.name, problem.weight.format) == ("scaled_mm", "fp8")
    ):
        kernel(torch.empty(form[0], dtype=form[1], device=problem.device.torch), *operands)


@pytest.mark.slow
@pytest.mark.parametrize("name", TACTICS)
def test_torchs_own_checks_pass_on_fake_tensors(name, monkeypatch):
    """A fake tensor holds no values, so a kernel that read one back would fail here too."""
    if name != "mps":
        needs(fake_bmm_widens, "fake for bmm.dtype_out")
    for function, shared in DECODERS.items():
        monkeypatch.setattr(expanded, function, shared)
    device, ran = gr.probe(name), set()
    for case in own_cases():
        for choice in real_choices(case, device):
            problem = choice.problem
            if problem.weight.layout == FNUZ.name and problem.weight.format != "fp8":
                continue
            if name == "gfx950" and case.act_quant == "mxfp8":  # see the next test
                continue
            with faking(device):
                if operands := fake_operands(problem):
                    run_on_fakes(choice, operands)
                    ran.add(choice.tactic.name)
    assert ran == TACTICS[name]


def test_rocms_mxfp8_passes_torchs_checks(monkeypatch):
    """Those size the weight's scales by M, so M is padded to N here."""
    device, case = gr.probe("gfx950"), quantized(Case(50, 64, 128), "mxfp8")
    (choice,) = real_choices(case, device)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    with faking(device):
        assert assemble(choice)(None, *fake_operands(choice.problem)).shape == (50, 64)
