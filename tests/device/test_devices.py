"""Rule 4: the device is the operand's, or the worker's own. The GPUs here are test doubles."""

import dataclasses
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import gemm_router as gr
from doubles import Plain
from gemm_router.device import absent, probing
from oracle import FORMATS, close, expected, operands


def card(name, major, minor, units, **more):
    return SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=units, **more)


@pytest.fixture
def rig(monkeypatch):
    """An Ampere card at index 0 and a Turing card at index 1, which is the worker's."""
    rig = SimpleNamespace(
        cards=[card("A100", 8, 0, 108), card("T4", 7, 5, 40)], current=1, asked=[]
    )
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: rig.asked.append(i) or rig.cards[i]
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: rig.current)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda")
    )
    probing._describe.cache_clear()
    yield rig
    probing._describe.cache_clear()


class OnArchitectures(Plain):
    def __init__(self, name, archs, priority):
        super().__init__(name, priority=priority)
        self.archs = archs

    def probe(self, device):
        gr.require(device.arch in self.archs, f"{device.arch} is not one of {sorted(self.archs)}")
        return "1"


def explain_on(device):
    with FakeTensorMode():
        return gr.explain(
            *(torch.empty(8, 8, dtype=torch.float16, device=device) for _ in range(2))
        )


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_worker_on_turing_gets_pre_ampere_choices(rig, register, order):
    register(OnArchitectures("ampere", {"sm_80", "sm_90"}, 90))
    register(OnArchitectures("older", {"sm_70", "sm_75", "sm_80"}, 60))
    found = {index: explain_on(f"cuda:{index}") for index in order}
    assert (found[0].backend, found[1].backend) == ("ampere", "older")
    assert "sm_75" in found[1].rejected["ampere"]
    assert found[0].problem.family != found[1].problem.family
    assert {s.name for s in gr.list_backends() if s.available} == {"older", "torch"}


def test_the_default_is_the_current_device_and_no_other_is_touched(rig):
    assert gr.probe() == gr.probe("cuda") == gr.Device("cuda", 1, "T4", "sm_75", 40, "nvidia")
    assert rig.asked == [1]
    rig.current = 0
    assert gr.probe().arch == "sm_80"


def test_a_model_ignores_the_index_and_does_not_rest_on_the_name(rig):
    rig.cards = [card("", 9, 0, 132), card("", 9, 0, 132), card("", 9, 0, 114), card("", 8, 9, 132)]
    models = [gr.probe(f"cuda:{i}").model for i in range(4)]
    assert models[0] == models[1] and len(set(models)) == 3


def test_rocm(rig, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    rig.cards[1] = card("MI300X", 9, 4, 304, gcnArchName="gfx942:sramecc+:xnack-")
    assert gr.probe() == gr.Device("cuda", 1, "MI300X", "gfx942", 304, "amd")


def test_xpu(rig, monkeypatch):
    arc = SimpleNamespace(name="Arc", architecture=0x30DC00800, gpu_eu_count=512)
    monkeypatch.setattr(torch.xpu, "get_device_properties", {2: arc}.get)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 2)
    assert gr.probe("xpu") == gr.Device("xpu", 2, "Arc", "dg2", 512, "intel")


def test_this_cpu():
    cpu = gr.probe("cpu")
    assert (cpu.type, cpu.index, cpu.present) == ("cpu", None, True) and cpu.arch and cpu.units > 0


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_any_other_device_works_and_nothing_reads_a_value(format):
    """A meta tensor raises where a GPU's would synchronise."""
    assert gr.probe("meta") == gr.Device("meta")
    x, w = torch.empty(5, 64, device="meta"), torch.empty(3, 32, 64, device="meta")
    w, ends = (
        gr.quantize(w, format) if format else w,
        torch.empty(3, dtype=torch.int32, device="meta"),
    )
    y = gr.route(x, gr.pack(w), offsets=ends, activation=gr.SwiGLU(), act_quant="fp8")
    assert (y.shape, y.device.type) == ((5, 16), "meta")
    assert gr.explain(x, w, offsets=ends).backend == "torch"


def test_importing_probes_nothing_and_loads_no_backend():
    script = """
import sys, torch, gemm_router.device.probing as probing
assert not torch.cuda.is_initialized() and not probing._describe.cache_info().currsize
lazy = {"gemm_router_cpu", "gemm_router_torch", "pydantic", "typer", "torch._dynamo"}
assert not lazy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_forked_child_probes_again_and_can_use_threads(register, threads):
    threads(2)
    mine, (x, w) = register(Plain(priority=1)), operands(16, 512, 512)
    want = expected(x, w)
    close(gr.route(x, w), want)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            close(gr.route(x, w), want)
            os._exit(len(mine.probed) != 2)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    close(gr.route(x, w), want)


@pytest.mark.parametrize(
    ("name", "arch", "vendor", "kind"),
    [
        ("SM_90a", "sm_90", "nvidia", "cuda"),
        ("sm100", "sm_100", "nvidia", "cuda"),
        ("gfx90a", "gfx90a", "amd", "cuda"),
        ("pvc", "pvc", "intel", "xpu"),
        ("H100", "sm_90", "nvidia", "cuda"),
        ("b200", "sm_100", "nvidia", "cuda"),
        ("Tesla T4", "sm_75", "nvidia", "cuda"),
        ("rtx4090", "sm_89", "nvidia", "cuda"),
        ("NVIDIA GeForce RTX-4090", "sm_89", "nvidia", "cuda"),
        ("mi300x", "gfx942", "amd", "cuda"),
        ("AVX2", "x86_64", "amd", "cpu"),
        ("aarch64", "arm64", "", "cpu"),
    ],
)
def test_absent_hardware(name, arch, vendor, kind):
    found = gr.probe(name)
    assert (found.arch, found.vendor, found.type, found.present) == (arch, vendor, kind, False)


def test_an_unknown_architecture_lists_the_known():
    with pytest.raises(gr.InvalidRequest, match=r"'sm_91'; known: .*gfx942"):
        gr.probe("sm_91")


def test_absent_hardware_is_explained_as_if_all_were_built_and_proven(register):
    mine = register(Plain(ready=False, proven=False))
    found = gr.explain(*operands(), device="gfx942")
    assert (found.backend, found.problem.device.arch) == ("mine", "gfx942") and not mine.built
    assert "it runs on CPUs" in found.rejected["cpu"] and not torch.cuda.is_initialized()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("h1000", "the nearest names are h100, "),
        ("H100 SXM5", "the nearest names are h100"),
        ("rtx4091", "the nearest names are rtx4090, "),
        ("mi300", "the nearest names are mi300x, mi300a"),
        ("cdua", "the nearest names are cuda"),
        ("qq", "give a torch device, .* sm_90, .* aarch64"),
    ],
)
def test_an_unknown_name_gets_the_nearest(name, hint):
    with pytest.raises(gr.InvalidRequest, match=f"cannot use device '{name}': {hint}"):
        gr.probe(name)


def test_a_product_has_its_own_size_and_no_name_hides_another():
    assert (gr.probe("l4").units, gr.probe("l40s").units) == (58, 142)
    assert all(gr.probe(part.name) == part for part in absent._PRODUCTS)


@pytest.mark.parametrize("isa", ["avx2", "avx512bw", "avx512", "amx"])
def test_another_cpu_gets_its_own_kernels(isa):
    x, w = operands()
    found = gr.explain(x, gr.quantize(w, "int8"), device=isa)
    assert (found.backend, found.tactic) == ("cpu", isa)


def test_this_cpu_described_gets_the_kernels_that_it_has():
    here, (x, w) = gr.probe("cpu"), operands()
    real, described = (
        {r.tactic for r in gr.explain(x, w, device=device).ranking if "amx" not in r.tactic}
        for device in (here, dataclasses.replace(here, present=False))
    )  # Linux may refuse AMX to a CPU that has it
    assert real == described
