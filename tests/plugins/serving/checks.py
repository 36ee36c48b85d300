"""Compares an engine's layers with a checkpoint's dense twin. Both engines' tests use it."""

import multiprocessing

import torch
import torch.nn.functional as F

import gemm_router as gr
from tests.plugins.serving.checkpoints import EXPERTS, SCHEMES, WIDTH

MLP = "model.layers.0.mlp"
MERGED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.down_proj": ("mlp.down_proj",),
}


def linear_layers(model):
    """Of a Llama, or of a mixture, whose shared expert stands for the MLP."""
    block = model.model.layers[0]
    return {name: block.get_submodule(in_model(model, name)) for name in MERGED}


def in_model(model, name):
    is_mixture = hasattr(model.model.layers[0].mlp, "experts")
    return name.replace("mlp.", "mlp.shared_expert.") if is_mixture else name


def rounded(x, act_quant, stored, names):
    """`x` as the checkpoint says to round it, found by multiplying an identity."""
    scales = [stored[key] for name in names if (key := f"{name}.input_scale") in stored]
    scales += [1 / stored[key] for name in names if (key := f"{name}.input_global_scale") in stored]
    if act_quant is None:
        return x.double()
    identity = gr.QTensor.from_parts(
        "int8",
        torch.eye(x.shape[1], dtype=torch.int8),
        torch.ones(1),
        input_scale=max(scales).reshape(()) if scales else None,
    )
    return gr.route(x, identity, act_quant=act_quant, out_dtype=torch.float32).double()


def assert_holds(held, values, scheme):
    # compressed-tensors gives its own reading of FP4 and MX in bfloat16.
    rtol = 2**-8 if scheme in ("NVFP4", "MXFP4", "MXFP8") else 1e-6
    torch.testing.assert_close(held.dequantize().double(), values.double(), rtol=rtol, atol=0)


def check(model, scheme, stored, twin, rank=0, ranks=1):
    """Each layer holds this rank's part of the twin's weight, and multiplies by it."""
    _, _, format, act_quant = SCHEMES[scheme]
    for name, layer in linear_layers(model).items():
        names = [f"model.layers.0.{in_model(model, one)}" for one in MERGED[name]]
        weights = [twin[f"{name}.weight"].double() for name in names]
        biases = [twin.get(f"{n}.bias", torch.zeros(len(twin[f"{n}.weight"]))) for n in names]
        x = torch.randn(5, weights[0].shape[1], generator=torch.Generator().manual_seed(2))
        x = x.bfloat16()
        if len(names) > 1:
            mine, bias = (torch.cat([t.chunk(ranks)[rank] for t in ts]) for ts in (weights, biases))
            terms = [rounded(x, act_quant, stored, names) @ mine.T + bias]
        else:
            xs, columns = x.chunk(ranks, 1), weights[0].chunk(ranks, 1)
            terms = [
                rounded(part, act_quant, stored, names) @ w.T
                for part, w in zip(xs, columns, strict=True)
            ]
            x, mine, terms[0] = xs[rank].contiguous(), columns[rank], terms[0] + biases[0]
            if not layer.reduce_results:  # the block adds up a shared expert's terms
                terms = [terms[rank]]

        held = layer.quant_method.packed.weight
        assert held.format == format
        assert_holds(held, mine, scheme)
        # Each rank's result is rounded to bfloat16, as may be the weights and the sum.
        y = layer(x)
        error = ((y[0] if isinstance(y, tuple) else y) - sum(terms)).abs()
        assert (error <= 2**-7 * (sum(map(abs, terms)) + sum(terms).std())).all()


def tokens():
    return torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(3)).bfloat16()


def assert_near(found, wanted, share):
    assert (found - wanted).norm() <= share * wanted.norm()


def mlp(x, name, act_quant, stored, twin, ranks):
    """Each rank rounds its own part of the hidden values."""
    gate, up, down = (f"{name}.{part}_proj" for part in ("gate", "up", "down"))
    x = rounded(x, act_quant, stored, [gate, up])
    gates, ups = (x @ twin[f"{one}.weight"].double().T for one in (gate, up))
    hidden = (F.silu(gates) * ups).bfloat16().chunk(ranks, 1)
    hidden = torch.cat(
        [rounded(part.contiguous(), act_quant, stored, [down]) for part in hidden], 1
    )
    return hidden @ twin[f"{down}.weight"].double().T


def check_experts(block, scheme, stored, twin, rank=0, ranks=1, whole_experts=False):
    """A rank holds a part of every expert, or some `whole_experts`. The block's sum is right."""
    (run, packed), (_, _, format, act_quant) = block, SCHEMES[scheme]
    gate, up, down = (
        torch.stack([twin[f"{MLP}.experts.{e}.{part}_proj.weight"] for e in range(EXPERTS)])
        for part in ("gate", "up", "down")
    )
    gate, up = (stack.chunk(ranks, 0 if whole_experts else 1)[rank] for stack in (gate, up))
    assert (packed.gate_up.format, packed.down.format) == (format, format)
    assert packed.act_quant == act_quant
    assert_holds(packed.gate_up, torch.cat([gate, up], 1), scheme)
    assert_holds(packed.down, down.chunk(ranks, 0 if whole_experts else 2)[rank], scheme)

    x, how = tokens(), (act_quant, stored, twin)
    scores, chosen = x[:, :EXPERTS].double().softmax(1).topk(2)
    wanted = x[:, EXPERTS, None].double().sigmoid() * mlp(x, f"{MLP}.shared_expert", *how, ranks)
    for e in range(EXPERTS):
        output = mlp(x, f"{MLP}.experts.{e}", *how, 1 if whole_experts else ranks)
        wanted += (scores * (chosen == e)).sum(1, keepdim=True) * output
    # A hidden value that differs in its last bit may round to another code, a quarter away in FP4.
    assert_near(run(x.clone()), wanted, 2**-4 if act_quant else 2**-6)


def check_gpt_oss(block, format, twin):
    (run, packed), x = block, tokens()
    assert (packed.gate_up.format, packed.down.format) == (format, format)
    gate_up, first, down, second = (
        twin[f"{MLP}.experts.{name}"].double()
        for name in ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
    )
    both = x.double() @ gate_up + first[:, None]
    gates, ups = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    outputs = (gates * (1.702 * gates).sigmoid() * (ups + 1)) @ down + second[:, None]
    logits, chosen = x[:, :EXPERTS].double().topk(2)
    scores = torch.zeros(len(x), EXPERTS).double().scatter(1, chosen, logits.softmax(1))
    assert_near(run(x.clone()), torch.einsum("te,eth->th", scores, outputs), 2**-6)


def on_two_ranks(work, as_rank):
    """They are forked, so that they need not import the engine again."""

    def run(rank):
        torch._C.set_num_threads(1)  # a fork has none of its parent's threads
        with as_rank(rank):
            work(rank)

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in range(2)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(600)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
