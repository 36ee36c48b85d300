"""Rule 3: no kernel is trusted before it is checked."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gemm_router as gr
import gemm_router.check.operands
from doubles import Plain
from gemm_router.testing import Case, run_case
from oracle import FORMATS, close, expected, operands, values


def write_past_the_end(out, *_):
    out.as_strided((out.numel() + 1,), (1,))[-1] = 0


FAULTS = {
    "one column": lambda out, *_: out[:, 77].mul_(1.5).add_(0.5),
    "one row": lambda out, *_: out[len(out) * 2 // 3].zero_(),
    "the last element": lambda out, *_: out[-1, -1].add_(1),
    "NaN": lambda out, *_: out[0, 3].fill_(torch.nan),
    "out of bounds": write_past_the_end,
    "raises": lambda *_: 1 / 0,
}


def assert_caught(mine, x, w, **options):
    with pytest.warns(gr.RouterWarning, match="mine/only failed") as warnings:
        y = gr.route(x, w, **options)
    close(y, expected(x, w, **options))
    calls = len(mine.calls)
    gr.route(x, w, **options)
    assert len(warnings) == 1 and len(mine.calls) == calls
    assert "failed" in gr.explain(x, w, **options).rejected["mine"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("m", [1, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_is_caught(register, fault, m, dtype):
    assert_caught(register(Plain(spoil=FAULTS[fault])), *operands(m, 200, 64, dtype))


@pytest.mark.parametrize("format", [None, "int4"])
def test_32_dropped_elements_of_32768_are_caught_in_bf16(register, format):
    x, w = operands(1, 32, 32768, torch.bfloat16)
    drop = Plain(
        features={"format:int4"}, spoil=lambda out, x, w: out.copy_(x[:, :-32] @ w[:, :-32].T)
    )
    assert_caught(register(drop), x, gr.quantize(w, format) if format else w)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 100.0])
@pytest.mark.parametrize("beta", ["beta1", "beta2"])
def test_an_ignored_beta_is_caught_at_any_scale_of_weight(register, beta, scale):
    class Ignores(Plain):
        def build(self, problem, tactic):
            return super().build(dataclasses.replace(problem, activation=gr.SituGLU()), tactic)

    x, w = operands(1, dtype=torch.bfloat16)
    assert_caught(
        register(Ignores(features={"activation:situglu"})),
        x,
        w * scale,
        activation=gr.SituGLU(**{beta: 8}),
    )


def test_float32_that_is_quietly_rounded_is_caught(register):
    rounds = Plain(spoil=lambda out, x, w: out.copy_(x.half().float() @ w.half().float().T))
    assert_caught(register(rounds), *operands())


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_a_warm_up_on_zeros_or_nans_proves_nothing(register, fill):
    wrong, (x, w) = register(Plain(spoil=lambda out, *_: out.mul_(2))), operands()
    with pytest.warns(gr.RouterWarning, match="mine/only failed"):
        gr.route(torch.zeros_like(x), torch.full_like(w, fill))
    close(gr.route(x, w), expected(x, w))
    gr.unregister_backend(wrong.name)
    register(Plain())
    gr.route(torch.zeros_like(x), torch.full_like(w, fill))
    assert gr.explain(x, w).backend == "mine"


class Eager(Plain):
    """Rounds to the operands' dtype after every step, as eager PyTorch does."""

    def build(self, problem, tactic):
        def kernel(out, x, weight, extras):
            weight = weight.dequantize(x.dtype) if isinstance(weight, gr.QTensor) else weight
            gate, up = ((x.float() @ weight.float().T).to(x.dtype) + extras.bias).chunk(2, -1)
            out.copy_(F.silu(gate) * up + extras.residual)

        return kernel


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("k", [1, 40, 4096])
@pytest.mark.parametrize("kind", ["normal", "tiny", "huge", "positive", "outliers", "dead rows"])
def test_a_right_kernel_raises_no_false_alarm(register, dtype, k, kind):
    register(Eager(features={"bias", "residual", "activation:swiglu", "format:int4", "part:zeros"}))
    x, w = operands(30, 128, k)
    w = {
        "normal": w,
        "tiny": w * 1e-5,
        "huge": w * 1e3,
        "positive": w.abs() + 1,
        "outliers": w * (1 + 300 * (torch.rand_like(w) < 0.01)),
        "dead rows": w * (torch.rand(128, 1) < 0.5),
    }[kind].to(dtype)
    options = {
        "bias": torch.ones(128, dtype=dtype),
        "residual": torch.ones(30, 64, dtype=dtype),
        "activation": gr.SwiGLU(),
    }
    before = gr.stats().fallbacks
    for name in ("mine", "cpu", "torch"):
        for weight in (w, gr.quantize(w, "int4", symmetric=False)):
            gr.route(x.to(dtype), weight, backend=name, **options)
    assert gr.stats().fallbacks == before


def test_a_weight_whose_partial_sums_overflow_raises_no_false_alarm(backend):
    x, w = torch.zeros(24, 64), torch.full((32, 64), 3e38)
    assert not gr.route(x, w, backend=backend).any()


def test_a_fault_costs_only_its_family(register):
    register(Plain(spoil=lambda out, x, w: len(x) > 4 and out.zero_()))
    with pytest.warns(gr.RouterWarning):
        gr.route(*operands(8))
    assert [gr.explain(*operands(m)).backend == "mine" for m in (2, 8)] == [True, False]


def test_a_kernel_that_mistakes_leading_dimensions_is_caught(register):
    mine, (x, w) = (
        register(Plain(spoil=lambda out, *_: out.view(-1, 64)[len(out) :].zero_())),
        operands(6),
    )
    gr.route(x, w)
    assert_caught(mine, x.view(2, 3, -1), w)


def test_a_failed_build_moves_on(register):
    mine = register(Plain())
    mine.build = lambda *_: 1 / 0
    assert_caught(mine, *operands())


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), MemoryError(), KeyboardInterrupt()], ids=repr
)
def test_no_memory_and_ctrl_c_are_not_the_kernels_fault(register, error):
    def fail(*_):
        raise error

    mine, (x, w) = register(Plain(spoil=fail)), operands()
    with pytest.raises(type(error)):
        gr.route(x, w)
    mine.spoil, mine.calls = None, []
    close(gr.route(x, w), expected(x, w))
    assert len(mine.calls) == 2  # the check, then the call


def test_a_kernel_that_raises_later_is_replaced(register):
    mine, (x, w) = register(Plain()), operands()
    layer = gr.Linear(w, pack=False)
    for _ in range(3):
        layer(x)
    mine.spoil = FAULTS["raises"]
    with pytest.warns(gr.RouterWarning, match="raised ZeroDivisionError"):
        close(layer(x), expected(x, w))
    calls = len(mine.calls)
    close(layer(x), expected(x, w))
    assert len(mine.calls) == calls


def test_the_users_random_state_is_untouched():
    x, w = operands(7, 34, 51)
    state = torch.get_rng_state()
    gr.route(x, gr.pack(gr.quantize(w * 0, "int4")), w[:, 0], activation="gelu")
    assert torch.equal(state, torch.get_rng_state())


def test_a_tall_problem_is_checked_with_fewer_rows(register):
    mine = register(Plain())
    gr.route(torch.zeros(200_003, 64), torch.randn(64, 64))
    checked, real = (call["shape"][0] for call in mine.calls)
    assert real == 200_003 and checked < real / 4 and checked % 256 == real % 256


def test_verify_turns_it_off_and_on_again(register):
    mine, (x, w) = register(Plain(spoil=lambda out, *_: out.zero_())), operands()
    with gr.settings(verify=False):
        assert not gr.route(x, w).any()
    assert_caught(mine, x, w)


class Stale(Plain):
    def build(self, problem, tactic):
        first = []
        return lambda out, x, weight, extras: (first.append(weight), out.copy_(x @ first[0].T))


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (Stale(), "column"),
        (Plain(spoil=write_past_the_end), "wrote past"),
        (Plain(spoil=lambda out, x, w: x.zero_()), "column|changed an input"),
        (
            Plain(spoil=lambda out, *_: out.add_(torch.rand(()) * 1e-6), deterministic=True),
            "determinism",
        ),
        (
            Plain(spoil=lambda out, *_: out.add_(len(out) * 2e-7), batch_invariant=True),
            "batch invariance",
        ),
    ],
)
def test_the_conformance_suite_finds_what_one_call_cannot(wrong, text):
    assert run_case(Plain(), Case(9, 16, 32, "f32")) == ["mine/only on plain"]
    with pytest.raises(AssertionError, match=text):
        run_case(wrong, Case(9, 16, 32, "f32"))


@pytest.mark.slow
@pytest.mark.parametrize("stack", [{}, {"form": "grouped", "groups": 5}], ids=["plain", "stack"])
@pytest.mark.parametrize(
    "weight",
    [
        *({"memory": memory} for memory in ("contiguous", "padded", "transposed")),
        *({"format": name} for name in FORMATS),
        {"format": "fp8", "options": (("per", "tensor"),), "parts": ("input_scale",)},
        {"format": "int4", "options": (("symmetric", False),), "parts": ("g_idx",)},
        {"format": "nvfp4", "parts": ("global_scale",)},
    ],
    ids=str,
)
def test_a_large_random_weight_is_what_the_problem_describes(monkeypatch, weight, stack):
    monkeypatch.setattr(gemm_router.check.operands, "_WHOLE_VALUES", 0)
    case = Case(9, 300, 160, **weight, **stack)
    problem = case.problem()
    made = gemm_router.check.operands.Source(problem, seed=0).weight()
    if isinstance(made, gr.QTensor):
        assert made._forms == case._weight()._forms
    else:
        assert made.stride() == problem.weight.strides
    assert 0.7 < values(made).std() * 160**0.5 < 1.4 and run_case("torch", case)


@pytest.mark.slow
def test_the_check_of_a_large_weight_takes_little_memory(fresh_processes):
    """In a new process, whose heap has no room to spare. Zeros call for a second weight."""
    script = """
import re, torch, gemm_router as gr
def memory(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
w = torch.empty(49155, 1024, dtype=torch.bfloat16).copy_(torch.randn(1024) / 32)
codes = torch.zeros(w.shape, dtype=torch.int8)
gr.route(w[:1], w[:64], backend="torch")
for weight in (w, gr.QTensor.from_parts("int8", codes, torch.ones(49155, 1))):
    before = memory("VmRSS")
    gr.route(w[:1], weight, backend="torch")
    print(memory("VmHWM") - before)
"""
    ordinary, zeros = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert ordinary < 64 and zeros < 64 + 48
