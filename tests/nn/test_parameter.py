"""A packed weight among code that was written for `nn.Linear`."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn

import gemm_router as gr
from doubles import Plain
from oracle import close, expected, operands

KINDS = pytest.mark.parametrize("format", [None, "int4"])


def make(format, n=64, **options):
    w = torch.randn(n, 96)
    return gr.Linear(gr.quantize(w, format) if format else w, torch.randn(n), **options)


@KINDS
def test_it_is_an_nn_linear_with_a_parameter(format):
    layer, x = make(format), operands()[0]
    w = layer.weight
    assert (
        isinstance(layer, nn.Linear) and isinstance(w, gr.QTensor) and isinstance(w, nn.Parameter)
    )
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert (w.dtype, w.size(), w.size(1), w.ndim, w.numel()) == (
        torch.float32,
        (64, 96),
        96,
        2,
        6144,
    )
    assert w.numel() * w.element_size() == w.nbytes and not w.requires_grad and w.is_cpu
    plans = gr.stats().plans
    y = F.linear(x, weight=w, bias=layer.bias)
    assert gr.stats().plans == plans + 1 and torch.equal(y, layer(x))
    assert layer.bfloat16().weight.dtype == torch.bfloat16 and layer.float().weight.dtype == x.dtype


def test_a_backend_still_gets_a_weight_that_is_no_tensor(register):
    seen = []

    class Spy(Plain):
        def build(self, problem, tactic):
            kernel = super().build(problem, tactic)
            return lambda out, x, w, extras: (seen.append(type(w)), kernel(out, x, w, extras))[1]

    register(Spy(features={"format:int4"}))
    layer, x = gr.Linear(gr.quantize(operands()[1], "int4"), pack=False), operands()[0]
    layer(x), gr.route(x, layer.weight), F.linear(x, layer.weight)
    assert set(seen) == {gr.QTensor}


@KINDS
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_operations_see_its_values(format, mode):
    w, x = make(format).weight, operands()[0]
    dense = w.dequantize()
    with mode():
        for operation in (
            lambda t: x @ t.T,
            lambda t: t.norm(dim=1),
            lambda t: t[3:9, ::2] + 1,
            lambda t: torch.cat(t.chunk(2), 1),
            lambda t: t.T.reshape(-1).clone(),
            lambda t: t.half(),
            lambda t: t.to(torch.float64),
            lambda t: torch.zeros_like(t),
            lambda t: torch.tensor(t.data.cpu().numpy()),
            lambda t: torch.tensor(copy.deepcopy(t[0]).tolist()),
        ):
            got = operation(w)
            assert type(got) is torch.Tensor
            torch.testing.assert_close(got, operation(dense))


WRITES = {
    "in place": lambda w: w.mul_(2),
    "data": lambda w: setattr(w, "data", w.data + 1),
    "index": lambda w: w.__setitem__(2, 0.5),
    "view": lambda w: w.T[:5].zero_(),
    "out": lambda w: torch.neg(w + 1, out=w),
    "init": nn.init.ones_,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_takes_effect_and_says_if_it_rounds(write):
    x = operands()[0]
    for format in (None, "int4"):
        layer = make(format)
        layer(x)
        write(dense := layer.weight.dequantize())
        if format:
            with pytest.warns(gr.RouterWarning, match="rounded to int4 again"):
                write(layer.weight)
            dense = gr.quantize(dense, format)
        else:
            write(layer.weight)
        close(layer(x), expected(x, dense, layer.bias))


@KINDS
@pytest.mark.filterwarnings("ignore:new values for a quantized weight")
def test_its_data_can_be_swapped_out_and_back(format):
    layer, x = make(format), operands()[0]
    before, layout, kept = layer(x), layer.weight.layout, layer.weight.data
    layer.weight.data = torch.zeros(64, 96)
    assert torch.equal(layer(x), layer.bias.expand(5, -1)) and layer.weight.layout == layout
    layer.weight.data = kept
    assert torch.equal(layer(x), before)


def test_asking_for_its_gradient_warns():
    layer = make("int4")
    with pytest.warns(gr.RouterWarning, match="cannot be trained"):
        layer.requires_grad_(True)
    layer(operands()[0]).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is not None


@KINDS
@pytest.mark.parametrize("n", [17, 256])
@pytest.mark.parametrize("pack", [False, True])
def test_loading_never_writes_into_the_callers_tensors(format, n, pack):
    w, bias, x = torch.randn(n, 96), torch.randn(n), operands()[0]
    given = gr.quantize(w, format, input_scale=2.0) if format else w
    layer, before = gr.Linear(given, bias, pack=pack), (gr.route(x, given, bias), bias.clone())
    other = gr.Linear(gr.quantize(-w, format, input_scale=3.0) if format else -w, -bias)
    layer.load_state_dict(other.state_dict())
    close(layer(x), other(x))
    assert torch.equal(gr.route(x, given, bias), before[0]) and torch.equal(bias, before[1])
    assert not format or given.input_scale == 2


def test_loading_keeps_the_addresses_that_nobody_else_holds():
    layer = make("int4", pack=False)

    def addresses():
        return [t.data_ptr() for t in (*layer.weight.parts.values(), layer.bias)]

    before = addresses()
    layer.load_state_dict(make("int4").state_dict())
    assert addresses() == before


def test_a_stock_layer_refuses_a_quantized_state_even_leniently():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(96, 64).load_state_dict(make("int4").state_dict(), strict=False)


@KINDS
def test_a_worker_shares_the_packed_weight(format):
    layer, other, x = make(format, 256).share_memory(), make(format, 256), operands()[0]
    assert layer.weight.is_shared()
    sent = pickle.loads(ForkingPickler.dumps(layer))
    assert sent.weight.layout == layer.weight.layout != "plain"
    sent.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


def test_a_shared_weight_stays_shared_in_a_copy():
    first = make("int4")
    both = copy.deepcopy(nn.Sequential(first, gr.Linear(first.weight)))
    assert both[0].weight is both[1].weight is not first.weight


def test_functional_call_takes_either_kind_of_weight():
    layer, other, x = make("int4"), make("int4"), operands()[0]
    for weight in (other.weight, other.weight.dequantize()):
        y = torch.func.functional_call(layer, {"weight": weight}, x)
        close(y, expected(x, other.weight, layer.bias))


def test_distributed_data_parallel_leaves_it_exact():
    layer = make("int4")
    before = layer.weight.dequantize()
    layer.bias.requires_grad_()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(layer)(operands()[0]).sum().backward()
    finally:
        dist.destroy_process_group()
    assert torch.equal(layer.weight.dequantize(), before) and (layer.bias.grad == 5).all()


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = make("int4")

    def forward(self, x):
        w = self.layer.weight
        x = x.to(w.device, w.dtype) if isinstance(w, torch.Tensor) and w.size(1) else None
        return F.linear(x, w) + self.layer(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_follow_a_parent_that_reads_it():
    model, x = Reads(), operands()[0]
    graphs = [torch.compile(model, backend="aot_eager", fullgraph=True), torch.jit.trace(model, x)]
    torch.jit.save(graphs[-1], file := io.BytesIO())
    graphs.append(torch.jit.load(io.BytesIO(file.getvalue())))
    for strict in (False, True):
        torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
        graphs.append(torch.export.load(io.BytesIO(file.getvalue())).module())
    for graph in graphs:
        assert torch.equal(graph(2 * x), model(2 * x))
