"""A clock that only its backends advance, so that tuning is tested without timing anything."""

import pytest
import torch

import gemm_router as gr
from doubles import Plain
from gemm_router.device import runtime
from gemm_router.registry import registry
from gemm_router.routing.autotune import candidates
from gemm_router.tuning import store, timer
from gemm_router_torch.rules import TorchBackend

OTHERS = 900e-6  # what any real backend's call takes
elapsed = [0.0]


def seconds_each(call, count, index):
    elapsed[0] = 0.0
    for _ in range(count):
        call()
    return elapsed[0] / count or OTHERS


def stop_the_clock(patch=setattr):
    patch(runtime("cpu"), "seconds_each", seconds_each)
    patch(timer, "COLD_BYTES", 1 << 16)
    patch(candidates, "TURN_SECONDS", 0)  # this clock has no noise, so one call is enough


class Racer(TorchBackend):
    """Right tactics, by falling priority. Each has its microseconds, or a function of M."""

    layouts = ()

    def __init__(self, name="racer", top=100, flags=None, **costs):
        self.name, self.top, self.flags, self.costs = name, top, flags or {}, costs
        self.version, self.calls, self.built, self.spoil = "1", [], [], {}

    def probe(self, device):
        return self.version

    def cost(self, name, m):
        return self.costs[name](m) if callable(self.costs[name]) else self.costs[name]

    def tactics(self, problem):
        config = super().tactics(problem)[-1].config
        return [
            gr.Tactic(name, self.top - place, config, **self.flags.get(name, {}))
            for place, name in enumerate(self.costs)
            if self.cost(name, problem.m) is not None
        ]

    def build(self, problem, tactic):
        right = super().build(problem, tactic)
        self.built.append(tactic.name)

        def kernel(out, x, weight, extras):
            self.calls.append(tactic.name)
            elapsed[0] += self.cost(tactic.name, problem.m) * 1e-6
            return self.spoil.get(tactic.name, lambda run, *given: run(*given))(
                right, out, x, weight, extras
            )

        return kernel


class Rolled(gr.Layout):
    """Any weight, with each part's columns moved by one."""

    def __init__(self, name):
        self.name = name

    def pack(self, weight, parts):
        return {name: part.roll(1, -1) for name, part in parts.items()}

    def unpack(self, weight, parts, start, stop):
        return {name: part[start:stop].roll(-1, -1) for name, part in parts.items()}


class Reader(Plain):
    """Reads one layout, in `decode` microseconds at M=1 and in `prefill` at any other."""

    def __init__(self, name, decode, prefill, layout=None, **tactic):
        super().__init__(name, {"bias", "format:int4", "activation:relu"}, **tactic)
        self.costs, self.version, self.layout = (decode, prefill), "1", layout or f"{name}-1"
        self.layouts = () if self.layout == "plain" else (Rolled(self.layout),)

    def probe(self, device):
        return self.version

    def tactics(self, problem):
        gr.require(problem.weight.layout == self.layout, "it reads another layout")
        return [self.tactic] if self.costs[problem.m > 1] else []

    def build(self, problem, tactic):
        right = super().build(problem, tactic)

        def kernel(*operands):
            elapsed[0] += self.costs[problem.m > 1] * 1e-6
            right(*operands)

        return kernel


def tune(*operands, **options):
    """How many races a block around one call holds."""
    before = gr.stats().tuned
    with gr.autotune():
        gr.route(*operands, **options)
    return gr.stats().tuned - before


def chosen(*operands, **options):
    found = gr.explain(*operands, **options)
    return f"{found.backend}/{found.tactic} {found.source}"


def restart():
    """Forget the stores and what was learned of each backend, as a new process would."""
    store._stores.clear()
    for entry in registry.entries().values():
        if not entry.installed:
            gr.unregister_backend(entry.name)
            gr.register_backend(entry.backend)
    registry.generation += 1


def product(m=4, n=16, k=32):
    return torch.randn(m, k), torch.randn(n, k)


@pytest.fixture(autouse=True)
def path(isolated, monkeypatch, tmp_path):
    """An empty store's."""
    stop_the_clock(monkeypatch.setattr)
    gr.configure(cache_dir=tmp_path / "cache")
    return tmp_path / "cache" / store.NAME
