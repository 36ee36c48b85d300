"""The backward pass: what it multiplies, what it keeps, and its values in every form."""

import pytest
import torch
import torch.nn.functional as F

import gemm_router as gr
from doubles import Everything, Plain
from gemm_router.device import arithmetic
from gemm_router.ops import backward_products
from gemm_router_torch.devices import kernels_of
from oracle import FORMATS, GLUS, activate, close, expected, operands, values

BF16 = torch.bfloat16
ENDS = [0, 3, 3, 20, 21]  # with empty groups, and two rows to spare


def gradients(y, *leaves, **options):
    seeded = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(y, leaves, seeded.to(BF16).to(y.dtype), **options)


def assert_same(got, want, *leaves):
    close(got, want)
    for pair in zip(gradients(got, *leaves), gradients(want, *leaves), strict=True):
        close(*pair)


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def by_group(x, weight, bias=None, alpha=None, row_scale=None, residual=None, activation=None):
    def some(t, index, default=None):
        return default if t is None else t[index]

    pieces = [
        expected(
            x[rows],
            values(weight)[group],
            some(bias, group),
            alpha=some(alpha, group, 1.0),
            row_scale=some(row_scale, rows),
            residual=some(residual, rows),
            activation=activation,
        )
        for group, rows in enumerate(map(slice, [0, *ENDS], ENDS))
    ]
    return F.pad(torch.cat(pieces), (0, 0, 0, len(x) - ENDS[-1]))


@pytest.fixture(params=["host", "accelerator", "accelerator with grouped_mm"])
def machine(request, monkeypatch):
    """Runs an accelerator's steps on the CPU. Every weight is cut into several slices."""
    monkeypatch.setattr(backward_products, "HOST_VALUES", 1)
    monkeypatch.setattr(backward_products, "DEVICE_VALUES", 2 * 144 * 64)
    monkeypatch.setattr(backward_products, "_on_host", lambda _: request.param == "host")
    monkeypatch.setattr(backward_products, "has_grouped_mm", lambda *_: "mm" in request.param)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
def test_it_is_two_products_in_the_operands_dtype(register, dtype):
    spy, (x, w) = register(Everything()), operands(m=7, dtype=dtype)
    y = gr.route(x.requires_grad_(), w.requires_grad_(), activation=gr.SwiGLU())
    spy.built.clear()
    y.sum().backward()
    assert {(p.m, p.n, p.k, p.dtype) for p in spy.built} == {(7, 96, 64, dtype), (64, 96, 7, dtype)}


def test_an_expert_layer_fuses_dglu(register):
    spy, glu = register(Everything()), gr.SituGLU()
    x, up, down = leaf(4, 16), leaf(3, 32, 16), leaf(3, 16, 16)
    y = gr.moe(x, up, down, torch.randint(3, (4, 2)), torch.rand(4, 2), activation=glu)
    spy.built.clear()
    y.sum().backward()
    assert {(p.form, p.activation) for p in spy.built} == {
        ("grouped", gr.DGLU(glu)),
        ("grouped", None),
    }


def test_a_list_of_backends_holds_but_for_torch(register):
    other, listed = register(Everything()), register(Plain(features={"format:int8"}))
    listed.tactics = lambda problem: [listed.tactic] * problem.weight.quantized
    x, q = leaf(5, 96), gr.quantize(operands()[1], "int8")
    assert_same(gr.route(x, q, backend="mine"), expected(x, q), x)
    assert not other.built


@pytest.mark.parametrize(
    ("trained", "activation", "kept"),
    [
        ("x", None, [(64, 96)]),
        ("weight", None, [(5, 96)]),
        ("x", gr.SwiGLU(), [(64, 96), (5, 64)]),
        ("x", "silu", [(64, 96), (5, 64)]),
    ],
)
def test_only_what_is_needed_is_kept(trained, activation, kept):
    given, saved = dict(zip(("x", "weight"), operands(), strict=True)), []
    given[trained].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), None.__eq__):
        gr.route(**given, activation=activation)
    assert saved == kept


@pytest.mark.parametrize("activation", ["relu", "relu2", "gelu_tanh", *GLUS[:9:2]], ids=str)
def test_the_result_may_be_updated_in_place(activation):
    x, w = (t.requires_grad_() for t in operands())
    got = gr.route(x, w, activation=activation).mul_(2)
    assert_same(got, 2 * expected(x, w, activation=activation), x, w)


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        ((8,), (4, 8), (4,)),
        ((2, 3, 8), (4, 8), (4,)),
        ((2, 3, 8), (2, 4, 8), (4,)),
        ((2, 3, 8), (2, 4, 8), (2, 4)),
        ((0, 8), (4, 8), (4,)),
        ((3, 0), (4, 0), (4,)),
    ],
)
@pytest.mark.parametrize("activation", [None, gr.SwiGLU()], ids=str)
def test_every_shape(x, weight, bias, activation):
    given, options = (
        [leaf(*x), leaf(*weight), leaf(*bias)],
        {"activation": activation, "alpha": 0.5},
    )
    residual = leaf(*x[:-1], 2 if activation else 4)
    got, want = (f(*given, residual=residual, **options) for f in (gr.route, expected))
    assert_same(got, want, *given, residual)


def test_a_wide_16_bit_weight_gets_its_gradient_in_slices():
    x, w = leaf(9, 32, dtype=BF16), leaf(600, 32, dtype=BF16)
    assert_same(gr.route(x, w), expected(x, w), x, w)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_an_irregular_batch_costs_no_check_for_the_weights_gradient(dtype):
    w, plans = leaf(1100, 256, dtype=dtype), []
    for m in (33, 32):
        x = torch.randn(m, 256).to(dtype)
        y, before = gr.route(x, w), sum(gr.stats().plans_by_backend.values())
        assert_same(y, expected(x, w), w)
        plans.append(sum(gr.stats().plans_by_backend.values()) - before)
    assert plans[0] == 0 < plans[1]


def test_a_transposed_weight_gets_a_gradient_that_lies_as_it_does():
    x, w = leaf(5, 8), leaf(8, 4)
    assert_same(gr.route(x, w.T), expected(x, w.T), w)
    assert gradients(gr.route(x, w.T), w)[0].is_contiguous()


def test_a_quantized_x_gives_the_weight_its_gradient():
    x, w = gr.quantize(torch.randn(5, 96), "fp8"), leaf(64, 96)
    assert_same(gr.route(x, w, out_dtype=torch.float32), expected(x, w), w)


def test_dglu_has_gradients_of_its_own():
    x, w, saved = leaf(5, 8), leaf(4, 8), leaf(5, 8)
    pre = saved.double()
    (want,) = torch.autograd.grad(
        activate(pre, gr.SwiGLU()), pre, expected(x, w), create_graph=True
    )
    assert_same(gr.route(x, w, activation=gr.DGLU(gr.SwiGLU()), saved=saved), want, x, w, saved)


def test_a_row_scale_undoes_an_overflow_of_float16():
    x, scale = torch.full((2, 8), 200.0).half().requires_grad_(), torch.full((2,), 2.0**-10)
    close(gr.route(x, x.detach(), row_scale=scale), expected(x, x, row_scale=scale))


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_grouped(machine, dtype):
    x, w, bias = leaf(23, 64, dtype=dtype), leaf(5, 144, 64, dtype=dtype), leaf(5, 144)
    got = gr.route(x, w, bias, offsets=torch.tensor(ENDS).int())
    assert_same(got, by_group(x, w, bias), x, w, bias)


@pytest.mark.parametrize("trains_alpha", [False, True])
def test_grouped_with_a_whole_epilogue(trains_alpha):
    given = {"x": leaf(23, 8), "weight": leaf(5, 6, 8), "bias": leaf(5, 6)}
    given |= {"row_scale": leaf(23), "residual": leaf(23, 3)}
    given["alpha"] = torch.randn(5, requires_grad=trains_alpha)
    got = gr.route(**given, offsets=torch.tensor(ENDS).int(), activation=gr.GeGLU())
    leaves = [t for t in given.values() if t.requires_grad]
    assert_same(got, by_group(**given, activation=gr.GeGLU()), *leaves)


def test_a_nan_stays_in_its_group(machine):
    x, w = torch.randn(23, 64), leaf(5, 144, 64)
    x[2, 0] = x[22] = torch.nan
    y = gr.route(x, w, offsets=torch.tensor(ENDS).int())
    (found,) = torch.autograd.grad(y, w, y.detach())
    assert found.isnan().any((1, 2)).tolist() == [False, True, False, False, False]


@pytest.fixture
def expanded(monkeypatch):
    """The most rows that `dequantize` has been given, by the backward pass alone."""
    sizes, dequantize = [], gr.QTensor.dequantize

    def spy(self, *dtype):
        sizes.append(self.shape[:-1].numel())
        return dequantize(self, *dtype)

    def measure(y, x):
        with monkeypatch.context() as patch:
            patch.setattr(gr.QTensor, "dequantize", spy)
            gradients(y, x, retain_graph=True)
        return max(sizes)

    return measure


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_a_weight_is_expanded_in_slices(monkeypatch, expanded, format):
    monkeypatch.setattr(backward_products, "HOST_VALUES", 1)
    x, w = leaf(2, 3, 96, dtype=BF16), operands(n=272, dtype=BF16)[1]
    q = gr.pack(gr.quantize(w, format) if format else w)
    y = gr.route(x, q)
    assert expanded(y, x) == 128
    assert_same(y, expected(x, q), x)


def test_a_quantized_stack(machine):
    q = gr.pack(gr.quantize(torch.randn(5, 144, 64), "int4", group_size=32))
    x, batch = leaf(23, 64), leaf(5, 2, 64)
    assert_same(gr.route(x, q, offsets=torch.tensor(ENDS).int()), by_group(x, q), x)
    assert_same(gr.route(batch, q), expected(batch, q), batch)


def test_an_accelerator_never_reads_the_offsets():
    x, w = torch.empty(23, 64, device="meta"), torch.empty(5, 144, 64, device="meta")
    ends, y = torch.empty(5, dtype=torch.int32, device="meta"), x.new_empty(23, 144)
    q, options = gr.quantize(torch.ones(w.shape), "int8").to("meta"), backward_products.Options()
    assert backward_products.over_groups(y, x, ends, options).shape == w.shape
    assert backward_products.through_qtensor(y, q, ends, options).shape == x.shape


@pytest.mark.parametrize("name", ["cpu", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
def test_the_core_and_the_torch_backend_agree_on_torchs_kernels(name, dtype):
    device = gr.probe(name)
    known = kernels_of(device)
    assert arithmetic.is_faster_in_float32(device, dtype) == (dtype not in known.arithmetic)
    assert arithmetic.has_grouped_mm(device, dtype) == (name != "cpu" and dtype in known.grouped)


def experts(format=None, dtype=torch.float32, tokens=9):
    """`moe`'s arguments, and its result in float64."""
    up, down = leaf(4, 64, 32, dtype=dtype, scale=0.2), leaf(4, 16, 32, dtype=dtype, scale=0.2)
    up, down = (gr.pack(gr.quantize(w.detach(), format)) if format else w for w in (up, down))
    x, ids, scores = (
        leaf(tokens, 32, dtype=dtype),
        torch.randint(-1, 5, (tokens, 2)),
        leaf(tokens, 2),
    )
    biases = {"gate_up_bias": leaf(4, 64, dtype=dtype), "down_bias": leaf(4, 16, dtype=dtype)}
    scores.data[(ids < 0) | (ids > 3)] = torch.nan

    def want(glu):
        total = 0
        for e, (first, second) in enumerate(zip(*biases.values(), strict=True)):
            hidden = expected(x, values(up)[e], first, activation=glu)
            share = scores.where(ids == e, 0).sum(1, keepdim=True)
            total = total + share * expected(hidden, values(down)[e], second)
        return total

    given = {"x": x, "gate_up": up, "down": down, "topk_ids": ids, "topk_weights": scores} | biases
    return given, want, [t for t in given.values() if getattr(t, "requires_grad", False)]


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("glu", [GLUS[0], GLUS[5], GLUS[13], GLUS[15]], ids=str)
def test_an_expert_layer(format, glu):
    given, want, leaves = experts(format)
    assert_same(gr.moe(**given, activation=glu), want(glu), *leaves)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_expert_layer_in_16_bits(autocast):
    """It rounds at each of a dozen steps, as eager code does, so whole results are compared."""
    given, want, leaves = experts(dtype=torch.float32 if autocast else BF16, tokens=1100)
    with torch.autocast("cpu", enabled=autocast):
        y = gr.moe(**given, activation=gr.SwiGLU())
        got = y, *gradients(y, *leaves)
    right = want(gr.SwiGLU())
    assert y.dtype == BF16
    for mine, true in zip(got, (right, *gradients(right, *leaves)), strict=True):
        assert (mine - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize("format", [None, "int8"])
def test_second_and_batched_derivatives_of_an_expert_layer(format):
    given, want, leaves = experts(format, tokens=3)
    cotangents = torch.randn(2, 3, 16)

    def derivatives(y):
        def back(cotangent, **options):
            return torch.autograd.grad(y, leaves, cotangent.to(y), retain_graph=True, **options)

        penalty = sum(g.square().sum() for g in back(cotangents[0], create_graph=True))
        batched = *back(cotangents, is_grads_batched=True), *torch.vmap(back)(cotangents)
        return *batched, *torch.autograd.grad(penalty, leaves)

    both = gr.moe(**given, activation=gr.SwiGLU()), want(gr.SwiGLU())
    for pair in zip(*map(derivatives, both), strict=True):
        close(*pair)


@pytest.mark.parametrize("transposed", [False, True])
def test_batched_and_constant_gradients_of_a_layer(transposed):
    x, w, bias = leaf(2, 3, 8), leaf(8, 4).T if transposed else leaf(4, 8), leaf(4)

    def jacobian(product):
        def layer(*given):
            return product(*given, activation=gr.SwiGLU())

        return torch.autograd.functional.jacobian(layer, (x, w, bias), vectorize=True)

    for pair in zip(jacobian(gr.route), jacobian(expected), strict=True):
        close(*pair)
    # The gradient of `sgn` is a tensor of zeros that has no memory.
    assert not torch.autograd.grad(gr.route(x, w).sgn().sum(), w)[0].any()


def test_batch_invariance_holds_with_gradients_too():
    x, w = (t.requires_grad_() for t in operands(dtype=BF16))
    with gr.settings(batch_invariant=True):
        y = gr.route(x, w, activation=gr.SwiGLU())
        assert torch.equal(y, gr.route(x.detach(), w.detach(), activation=gr.SwiGLU()))
    assert_same(y, gr.route(x, w, activation=gr.SwiGLU()), x, w)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    x, q = leaf(5, 96), gr.quantize(operands()[1], "int8")
    y = gr.route(x, q)
    q.parts["scales"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 16), (7, 131, 1059), (70, 96, 300)])
def test_the_cpu_kernels_read_a_transposed_weight(dtype, m, n, k):
    x, w = torch.randn(m, k).to(dtype), torch.randn(k, n + 1).to(dtype)[:, 1:].T
    close(gr.route(x, w, backend="cpu"), expected(x, w))
