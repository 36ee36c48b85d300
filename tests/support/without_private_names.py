"""For each list of torch's private names, imports the router without them and checks its results.

torch's own code needs them, so they are hidden only from the router's import.
"""

import json
import operator
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pydantic
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close


def import_without(names):
    real = operator.attrgetter

    def hiding(*paths):
        return real("no_such_name") if paths[0] in names else real(*paths)

    with mock.patch.object(operator, "attrgetter", hiding):
        import gemm_router

    return gemm_router


def check(names):
    gr = import_without(names)
    x, other, w, bias = torch.randn(3, 32), torch.randn(3, 32), torch.randn(16, 32), torch.randn(16)

    def ours(rows):
        return gr.route(rows, w, bias, activation="silu")

    def stock(rows):
        return F.silu(F.linear(rows, w, bias))

    def same(how, **tolerance):
        ours(x), ours(x)  # so that any shortcut is in place
        assert_close(how(ours), how(stock), **tolerance)

    def gradient(call):
        call(rows := x.clone().requires_grad_()).mul_(2).sum().backward()
        return rows.grad

    def tangent(call):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(forward_ad.make_dual(x, other))).tangent

    with warnings.catch_warnings(record=True) as said:
        ours(x), ours(x[:1])
    (text,) = [str(one.message) for one in said if one.category is gr.RouterWarning]
    assert all(name in text for name in names), text

    warnings.simplefilter("ignore")
    same(lambda call: call(other))
    same(gradient)
    same(tangent)
    same(lambda call: torch.jit.trace(call, x, check_trace=False)(other))
    same(lambda call: make_fx(call)(x)(other))
    same(lambda call: torch.vmap(call)(x))
    same(lambda call: torch.func.grad(lambda rows: call(rows).sum())(x))
    same(lambda call: torch.autocast("cpu")(call)(x), rtol=0.05, atol=0.05)
    out = torch.zeros(3, 16)
    assert_close(gr.route(x, gr.pack(w), out=out), x @ w.T)
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    assert gr.explain(x, w).problem.precision == "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    if len(names) == 1:  # the rest takes seconds
        return
    same(lambda call: torch.compile(call, backend="aot_eager", fullgraph=True)(other))
    same(lambda call: gradient(torch.compile(call, backend="aot_eager", fullgraph=True)))
    torch.compile(lambda: gr.route(other, w, out=out), backend="aot_eager", fullgraph=True)()
    assert_close(out, other @ w.T)
    with torch.profiler.profile() as profile:
        ours(x)
    assert any(event.name.startswith("gemm_router::") for event in profile.events())


# What torch and pydantic import on first use is then shared by the children.
pydantic.create_model("Model", field=Path | None)
torch.set_num_threads(1)
make_fx(torch.sin)(torch.ones(1))
assert_close(torch.ones(1), torch.ones(1))
torch.vmap(lambda t: torch.func.jvp(torch.sin, (t,), (t,)))(torch.ones(1, 1))

for names in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        try:
            torch.manual_seed(0)
            check(names)
            print("right", flush=True)
        except BaseException:
            print(f"without {names}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(1)
