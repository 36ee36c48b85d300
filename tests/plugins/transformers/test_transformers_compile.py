import copy
import pickle
import types

import pytest
import torch
import transformers

import gemm_router as gr
from gemm_router_transformers import cache, dynamo, load
from tests.plugins.transformers.tiny_models import IDS, assert_generates_alike, logits, tiny


def recording(graphs):
    """Settings under which Dynamo traces, and nothing is compiled."""

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph.forward

    return {"compile_config": transformers.CompileConfig(backend=backend, fullgraph=True)}


def products(graph):
    return sum(str(node.target).startswith("gemm_router.route") for node in graph.graph.nodes)


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(cache, "STEP", 4)


@pytest.mark.slow
def test_one_graph_serves_every_length_and_another_every_batch():
    stock, graphs = tiny("gemma3"), []
    model, settings = load(copy.deepcopy(stock), head="f32", compile=True), recording(graphs)
    for length, tokens in ((1, 3), (3, 14), (21, 6)):
        assert_generates_alike(model, stock, length, tokens=tokens, **settings)
    made = assert_generates_alike(model, stock, 9, **settings)
    more = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    longer = torch.cat([made.sequences, IDS[:1, :3]], 1)
    continued = model.generate(longer, cache=made.cache, **more, **settings)
    assert torch.equal(continued, stock.generate(longer, **more))
    # In each layer: q, k and v; two for attention; its output; and two for the MLP.
    assert [products(graph) for graph in graphs] == [2 * 6 + 1]
    for batch, length in ((2, 5), (3, 11)):
        assert_generates_alike(model, stock, length, batch, tokens=6, **settings)
    assert len(graphs) == 2


@pytest.mark.slow
def test_joined_projections_follow_every_change_of_their_weights(tmp_path):
    def pair(**options):
        stock = tiny("qwen2", num_hidden_layers=1)
        return [load(copy.deepcopy(stock), "int4", compile=c, **options) for c in (True, False)]

    (model, eager), graphs = pair(group_size=32), []
    settings = recording(graphs)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert model.get_memory_footprint() == eager.get_memory_footprint()
    assert_generates_alike(model, eager, 5, **settings)

    eager = pair(group_size=32)[1]
    model.load_state_dict(eager.state_dict())
    assert_generates_alike(model, eager, 5, **settings)
    new = gr.pack(gr.quantize(torch.randn(64, 128) / 8, "int4", group_size=32))
    for one in (model, eager):
        one.model.layers[0].self_attn.k_proj.weight = copy.deepcopy(new)
    with torch.inference_mode():
        model.generate(IDS[:1], max_new_tokens=1, **settings)
    assert_generates_alike(model, eager, 5, **settings)
    assert [products(graph) for graph in graphs] == [6 + 1]

    new = gr.quantize(torch.randn(64, 128) / 8, "int8")  # which cannot be joined
    for one in (model, eager):
        one.model.layers[0].self_attn.v_proj.weight = new
    assert_generates_alike(model, eager, 5, **settings)
    assert products(graphs[-1]) == 8 + 1

    model.save_pretrained(tmp_path)
    assert "cache" not in (tmp_path / "generation_config.json").read_text().replace("use_cache", "")
    for twin in (load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(eager))
    assert twin.get_compiled_call.__self__._model is twin


@pytest.mark.slow
def test_lora_reaches_joined_projections():
    peft = pytest.importorskip("peft")
    stock, graphs = tiny("llama", num_hidden_layers=1), []
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = []
    for base in (load(copy.deepcopy(stock), compile=True), stock):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, config).eval())
    assert_generates_alike(*models, 5, **recording(graphs))
    assert products(graphs[0]) == 6 + 1


def test_other_ways_to_generate_run_as_before():
    stock, graphs = tiny("llama", num_hidden_layers=1), []
    model = load(copy.deepcopy(stock), compile=True)
    for settings in (
        lambda: {"num_beams": 2},
        lambda: {"prompt_lookup_num_tokens": 2},
        lambda: {"use_cache": False},
        lambda: {"disable_compile": True},
        lambda: {"cache": transformers.DynamicCache()},
    ):
        got = model.generate(IDS[:1], max_new_tokens=3, **settings(), **recording(graphs))
        assert torch.equal(got, stock.generate(IDS[:1], max_new_tokens=3, **settings()))
    assert not graphs


@torch.no_grad()
def test_the_cache_stays_near_the_tokens_that_can_be_seen():
    model, ids = tiny("gemma3"), torch.randint(3, 96, (2, 60))
    growing = cache.growing_cache(model.config)
    pieces = ids.split([1, 20, 1, 1, 9, *[1] * 28], 1)
    got = torch.cat([model(piece, cache=growing).logits for piece in pieces], 1)
    torch.testing.assert_close(got, model(ids).logits, rtol=1e-4, atol=1e-4)
    assert [layer.keys.shape[2] for layer in growing.layers] == [8, 60]


@pytest.mark.slow
def test_an_encoder_decoder_uses_the_stock_static_cache():
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_ff=64, num_layers=1, decoder_start_token_id=0
    )
    stock, graphs = transformers.T5ForConditionalGeneration(config).eval(), []
    assert_generates_alike(load(copy.deepcopy(stock), compile=True), stock, 5, **recording(graphs))
    assert len(graphs) == 1


def test_a_model_that_does_not_generate_is_refused_unchanged():
    model = tiny("llama", num_hidden_layers=1).model
    with pytest.raises(gr.InvalidRequest, match="LlamaModel does not generate"):
        load(model, compile=True)
    assert not any(isinstance(module, gr.Linear) for module in model.modules())


@pytest.mark.network
def test_inductor_compiles_a_real_model_once():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {"num_hidden_layers": 1, "dtype": torch.float32}
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    model = load(name, head="f32", compile=True, **options)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for length in (3, 4100):
        assert_generates_alike(model, stock, length)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_guards_are_checked_again_only_when_a_size_changes(monkeypatch, breaks):
    stock, found = tiny("llama", num_hidden_layers=1), []
    model, checked = load(copy.deepcopy(stock), compile=True), dynamo.checked
    if breaks:
        model.register_forward_hook(lambda *_: torch._dynamo.graph_break())

    def noting(function, **arguments):
        found.append(checked(function, **arguments))
        return found[-1]

    monkeypatch.setattr(dynamo, "checked", noting)
    monkeypatch.setattr(cache, "STEP", 8)
    config = transformers.CompileConfig(backend="eager", mode=None)
    assert_generates_alike(model, stock, 3, tokens=10, compile_config=config)
    # The first step compiles, and the sixth makes the cache grow.
    assert [bool(one) for one in found] == ([False] * 9 if breaks else [False, True, True])


@pytest.mark.slow
def test_without_dynamos_private_names_it_warns_and_decodes_alike(monkeypatch):
    monkeypatch.setattr(dynamo, "torch", types.SimpleNamespace(__version__="9.0"))
    stock = tiny("llama", num_hidden_layers=1)
    model = load(copy.deepcopy(stock), compile=True)
    with pytest.warns(gr.RouterWarning, match="so each call takes longer") as said:
        assert_generates_alike(model, stock, 1, tokens=6, **recording([]))
    assert len({str(one.message) for one in said if one.category is gr.RouterWarning}) == 2
