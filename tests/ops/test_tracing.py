"""Rule 8: tracers see one opaque op."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import gemm_router as gr
from marks import slow_but
from oracle import FORMATS, close, expected, operands

OP = torch.ops.gemm_router.route.default


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, dynamic=True, backend=counter), counter


@pytest.mark.parametrize("format", slow_but([None, *FORMATS], "int4"))
@pytest.mark.parametrize("packed", [False, True])
def test_route_compiles_once_for_every_m(format, packed):
    w, bias, glu = operands()[1], torch.randn(64), gr.SituGLU(1.5, 3)
    w = gr.quantize(w, format) if format else w
    w = gr.pack(w) if packed else w
    function, counter = compiled(
        lambda x: gr.route(x, w, bias, activation=glu, alpha=0.5, backend=["cpu", "torch"])
    )
    for m in (7, 8, 50):
        x = torch.randn(m, 96)
        close(function(x), expected(x, w, bias, activation=glu, alpha=0.5))
    assert counter.frame_count == 1
    assert [n.target for n in counter.graphs[0].graph.nodes if "gemm_router" in str(n.target)] == [
        OP
    ]


def test_linear_through_inductor():
    x, w = operands()
    layer = gr.Linear(gr.quantize(w, "int4"), torch.randn(64), activation=gr.SwiGLU())
    function, counter = compiled(layer, "inductor")
    for m in (3, 17):
        x = torch.randn(2, m, 96)
        close(function(x), expected(x, layer.weight, layer.bias, activation=gr.SwiGLU()))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_compiled_function_tells_betas_apart():
    x, w = operands()
    given, _ = compiled(lambda x, glu: gr.route(x, w, activation=glu))
    for beta in (4.0, 0.5, 4.0):
        close(given(x, gr.SituGLU(beta)), expected(x, w, activation=gr.SituGLU(beta)))
    made, _ = compiled(
        lambda x, beta, alpha: gr.route(
            x, w, activation=gr.SituGLU(beta, layout="interleaved"), alpha=alpha
        )
    )
    for beta, alpha in ((4.0, 2.0), (0.5, 2.0), (0.5, 3.0)):
        close(
            made(x, beta, alpha),
            expected(x, w, activation=gr.SituGLU(beta, layout="interleaved"), alpha=alpha),
        )


@pytest.mark.slow
def test_every_glu_can_be_made_inside_a_graph():
    def products(x):
        made = gr.SwiGLU(), gr.GeGLU("tanh"), gr.ClampedSwiGLU(1.5, 3, offset=0.5), gr.SituGLU(2, 9)
        backward = gr.route(x, w, activation=gr.DGLU(made[1]), saved=saved)
        return [backward, *(gr.route(x, w, activation=glu) for glu in made)]

    (x, w), saved = operands(), torch.randn(5, 128)
    torch.testing.assert_close(compiled(products)[0](x), products(x), rtol=0, atol=0)


def test_out_compiles():
    (x, w), residual = operands(), torch.randn(5, 64)
    want = expected(x, w, residual=residual)
    function, _ = compiled(lambda x, y: gr.route(x, w, residual=y, out=y) * 2)
    close(function(x, residual), 2 * want)
    close(residual, want)


@pytest.mark.parametrize("format", [None, "int4"])
def test_backward_compiles(format):
    x, w = operands()
    layer = gr.Linear(
        gr.quantize(w, format) if format else torch.nn.Parameter(w), activation="gelu"
    )
    x.requires_grad_()
    (got,) = torch.autograd.grad(compiled(layer)[0](x).sum(), x)
    close(got, torch.autograd.grad(expected(x, layer.weight, activation="gelu").sum(), x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_a_traced_expert_layer_trains_at_every_m(tracer):
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Parameter(torch.randn(3, 32, 32) / 4)
            self.down = gr.pack(gr.quantize(torch.randn(3, 16, 16), "int8"))
            self.first = gr.Linear(torch.nn.Parameter(torch.randn(32, 64) / 8), torch.randn(32))

        def forward(self, x, ids, scores):
            return gr.moe(self.first(x), self.up, self.down, ids, scores, activation=gr.SwiGLU())

    model, rows = Experts(), {0: torch.export.Dim("m", min=2, max=4096)}
    function, counter = compiled(model)
    if tracer == "export":
        function = torch.export.export(model, tokens(6), dynamic_shapes=(rows,) * 3).module()
    for m in (5, 9):
        x, ids, scores = tokens(m)
        leaves = x.requires_grad_(), scores.requires_grad_(), model.up, model.first.weight
        got, want = (
            torch.autograd.grad(f(x, ids, scores).square().sum(), leaves) for f in (function, model)
        )
        for pair in zip(got, want, strict=True):
            close(*pair)
    assert counter.frame_count == (tracer == "compile")


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
def test_from_parts_traces(format):
    w = gr.quantize(operands()[1], format)

    def product(codes, scales):
        return gr.route(gr.QTensor.from_parts(format, codes, scales), w, out_dtype=torch.float32)

    function, counter = compiled(product)
    for m in (5, 9):
        parts = gr.quantize(torch.randn(m, 96), format).parts
        close(function(parts["codes"], parts["scales"]), product(parts["codes"], parts["scales"]))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_moe_compiles():
    up, down = (
        gr.pack(gr.quantize(torch.randn(4, *shape), "mxfp4")) for shape in ((64, 32), (32, 32))
    )

    def layer(x, ids, scores):
        return gr.moe(x, up, down, ids, scores, activation=gr.SwiGLU())

    function, counter = compiled(layer)
    for m in (7, 9):
        given = torch.randn(m, 32), torch.randint(-1, 5, (m, 2)), torch.rand(m, 2)
        close(function(*given), layer(*given))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.export.export(
            layer, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        ).module(),
    ],
    ids=["jit", "make_fx", "export"],
)
def test_a_trace_gives_new_values_for_new_inputs(trace, format):
    x, w = operands()
    layer = gr.Linear(gr.quantize(w, format) if format else w, activation=gr.SwiGLU())
    for _ in range(3):
        layer(x)
    other = torch.randn(9, 96)
    close(trace(layer, x)(other), expected(other, layer.weight, activation=gr.SwiGLU()))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_modes_see_the_op_and_plain_calls_skip_it():
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    (x, w), seen = operands(), []
    gr.route(x, w)
    with torch.profiler.profile() as profile:
        gr.route(x, w)
    assert "gemm_router::route" not in [event.name for event in profile.events()]
    with Recorder() as recorder:
        gr.route(x, w)
    with Functions():
        gr.route(x, w)
    assert [op for op, _ in recorder.calls] == [OP] and OP in seen


def test_a_wrapper_subclass():
    (a, w), b = operands(), torch.randn(5, 96)
    gr.route(a, w)
    y = gr.route(TwoTensor(a, b), w)
    close(y.a, expected(a, w))
    close(y.b, expected(b, w))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("format", slow_but([None, *FORMATS], "int4"))
def test_opcheck(with_out, format):
    x, w = operands()
    w = gr.quantize(w, format) if format else w
    q, out = gr.pack(w), torch.empty(5, 32) if with_out else None
    with Recorder() as recorder:
        gr.route(x, q, activation=gr.SwiGLU(), out=out)
    x.requires_grad_(not with_out)
    assert set(torch.library.opcheck(*recorder.calls[-1]).values()) == {"SUCCESS"}


def test_a_record_from_a_later_release_is_refused():
    x, w = operands()
    close(OP([x], [w], *[None] * 6, 1.0, "1\nrelu\n\n\n\n\n"), expected(x, w, activation="relu"))
    with pytest.raises(gr.InvalidRequest, match="version 2"):
        OP([x], [w], *[None] * 6, 1.0, "2\nanything")


class Layers(torch.nn.Module):
    """A `Linear`, a `route` and a `moe`, all in one format."""

    def __init__(self, format):
        super().__init__()

        def weight(*shape):
            values = torch.randn(shape) * shape[-1] ** -0.5
            return gr.pack(gr.quantize(values, format) if format else values)

        self.first = gr.Linear(weight(128, 64), torch.randn(128), activation=gr.SwiGLU())
        self.second, self.up, self.down = weight(64, 64), weight(3, 64, 64), weight(3, 64, 32)

    def forward(self, x, ids, scores):
        y = gr.route(self.first(x), self.second, residual=x)
        return gr.moe(y, self.up, self.down, ids, scores, activation=gr.SwiGLU())


def tokens(m):
    return torch.randn(m, 64), torch.randint(-1, 3, (m, 2)), torch.rand(m, 2)


@pytest.mark.parametrize("format", slow_but([None, *FORMATS], "nvfp4"))
@torch.no_grad()
def test_every_entry_point_compiles_once_and_exports(format):
    model = Layers(format)
    function, counter = compiled(model)
    rows = {0: torch.export.Dim("m", min=1, max=4096)}
    exported = torch.export.export(model, tokens(6), dynamic_shapes=(rows,) * 3).module()
    for m in (5, 6, 40):
        given = tokens(m)
        torch.testing.assert_close(function(*given), model(*given))
    for m in (1, 9):
        given = tokens(m)
        torch.testing.assert_close(exported(*given), model(*given))
    assert counter.frame_count == 1
    assert [node.target for node in exported.graph.nodes].count(OP) == 4
