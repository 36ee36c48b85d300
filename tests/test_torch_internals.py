"""Losing one of torch's private names costs speed, and never the import or a right answer."""

import ast
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemm_router as gr
from gemm_router import torch_internals
from gemm_router.ops.route import NO_OPTIONS
from gemm_router.routing.dispatch.fast_path import hit
from gemm_router.routing.key import NO_EXTRAS
from oracle import close, expected, operands

SOURCE = Path(torch_internals.__file__)
NAMES = re.findall(r'_(?:private|variable)\(\s*"([\w.]+)"', SOURCE.read_text())


def test_no_other_module_of_the_core_names_one():
    private = re.compile(r"\b(torch|forward_ad|profiler)(\.\w+)*\._[A-Za-z]|from torch\S* import _")
    others = [path for path in SOURCE.parent.rglob("*.py") if path != SOURCE]
    code = {path: ast.unparse(ast.parse(path.read_text())) for path in others}
    assert len(NAMES) > 15 and [path for path in others if private.search(code[path])] == []


def test_this_torch_has_them_all():
    x, w = operands()
    gr.route(x, w)
    assert torch_internals.lost == [] and hit(x, w, NO_EXTRAS, NO_OPTIONS) is not None


@pytest.mark.slow
def test_without_each_of_them_and_without_all():
    script = Path(__file__).parent / "support" / "without_private_names.py"
    groups = [*([name] for name in NAMES), NAMES]
    done = subprocess.run([sys.executable, script, json.dumps(groups)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode().split() == ["right"] * len(groups)


FACTS = {
    "shape": lambda t: t.shape,
    "strides": lambda t: t.stride(),
    "dtype": lambda t: t.dtype,
    "device": lambda t: t.device,
    "sign": lambda t: t.is_neg(),
    "gradient": lambda t: t.requires_grad,
    "type": type,
    "tracing": lambda _: torch.jit.is_tracing(),
    "transforms": lambda _: torch._C._are_functorch_transforms_active(),
    "autocast": lambda _: torch.is_autocast_enabled("cpu"),
}


@pytest.fixture
def guards(monkeypatch):
    """Puts in place of torch's guards ones that are blind to one fact."""

    def install(blind):
        def facts(tensors):
            return [read(t) for t in tensors for name, read in FACTS.items() if name != blind]

        class Guards:
            def __init__(self, *tensors, **_):
                self.seen = facts(tensors)

            def check(self, *tensors):
                return facts(tensors) == self.seen

        monkeypatch.setattr(torch_internals, "_TensorGuards", Guards)

    monkeypatch.setattr(torch_internals, "lost", [])
    unprobed = functools.cache(torch_internals._guards_work.__wrapped__)
    monkeypatch.setattr(torch_internals, "_guards_work", unprobed)
    return install


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("blind", FACTS)
def test_guards_that_miss_a_change_are_not_used(guards, blind):
    guards(blind)
    x, w = operands()
    with pytest.warns(gr.RouterWarning, match="TensorGuards.*each call takes longer"):
        gr.route(x, w)
    assert hit(x, w, NO_EXTRAS, NO_OPTIONS) is None
    close(gr.route(x, w), expected(x, w))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_probe_is_not_misled_by_the_callers_state_and_leaves_it_alone(guards):
    guards(None)
    x, w = operands()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        torch.jit.trace(lambda rows: gr.route(rows, w), x, check_trace=False)
    assert torch_internals._guards_work() and not torch.is_autocast_enabled("cpu")
