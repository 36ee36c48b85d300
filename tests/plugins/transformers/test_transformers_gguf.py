"""Files that llama.cpp wrote, against its own logits. See data/gguf."""

import json
import re
import struct
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import gemm_router as gr
from gemm_router_transformers import load
from paths import DATA
from tests.plugins.transformers.test_transformers_checkpoints import held

FILES = DATA / "gguf"
IDS = torch.arange(3, 15)[None] * 7 % 48


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def gap(model, name):
    theirs = load_file(FILES / "logits.safetensors")[name]
    return float((logits(model) - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(
    ("file", "kind", "formats"),
    [
        ("llama", "Llama", {"q4_k", "q5_0", "q5_k", "q6_k", "int8"}),
        ("qwen2", "Qwen2", {"int4", "int8"}),
        ("qwen3", "Qwen3", {"int8", "q5_1"}),
        ("gemma3", "Gemma3", {"q5_0", "int8"}),
        ("mixtral-00001-of-00002", "Mixtral", {"q5_1", "int8"}),
        ("qwen3moe", "Qwen3Moe", {"mxfp4", "int8"}),
        ("granitemoe", "GraniteMoe", {"int8"}),
    ],
)
def test_it_computes_what_llama_cpp_does_and_saves(file, kind, formats, tmp_path):
    model, name = load(FILES, gguf_file=f"{file}.gguf"), file.partition("-")[0]
    report = model.router_report
    assert type(model).__name__ == f"{kind}ForCausalLM" and held(model) <= formats
    # llama.cpp looks GELU up in a table of float16.
    assert gap(model, name) < (2**-9 if name == "gemma3" else 1e-5)
    assert not report.left and bool(report.experts) == (name == "mixtral" or "moe" in name)
    assert report.embeddings == ["model.embed_tokens"] * (name != "qwen3")  # whose is BF16
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name != "llama")
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["version"] == 1
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_type_that_no_format_holds_is_expanded_and_reported():
    report = load(FILES, gguf_file="llama.gguf").router_report
    assert report.expanded == {"model.layers.0.self_attn.v_proj.weight": "no format holds IQ3_S"}
    assert "expanded: model.layers.0.self_attn.v_proj.weight: no format holds" in str(report)


def test_it_takes_from_pretraineds_arguments_and_generates():
    options = {"dtype": torch.bfloat16, "device_map": "auto", "attn_implementation": "eager"}
    model = load(FILES, gguf_file="llama.gguf", act_quant="int8", use_cache=False, **options)
    assert model.dtype == torch.bfloat16 and gap(model, "llama") < 0.1
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.eos_token_id == 2
    assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 14)
    with pytest.raises(gr.InvalidRequest, match="already a gguf checkpoint"):
        load(FILES, "int4", gguf_file="qwen2.gguf")


@pytest.mark.parametrize(
    ("file", "kind"), [("llama", "AutoTokenizer"), ("granitemoe", "TokenizersBackend")]
)
def test_transformers_reads_the_tokenizer(file, kind):
    tokenizer = getattr(transformers, kind).from_pretrained(FILES, gguf_file=f"{file}.gguf")
    assert tokenizer.decode(tokenizer.encode("the file"), skip_special_tokens=True) == "the file"


def write_large(path, vocabulary=32768, width=1024, layers=8):
    """A Llama of Q4_K blocks, whose embedding and head are each over a fifth of it."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": layers, "context_length": 64, "attention.head_count": 8}
    for key, value in (sizes | {"embedding_length": width, "feed_forward_length": width}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    rows, norms = {"token_embd": vocabulary, "output": vocabulary}, ["output_norm"]
    for index in range(layers):
        parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        rows |= {f"blk.{index}.{part}": width for part in parts}
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
    blocks = torch.randint(64, (vocabulary, width // 256 * 144), dtype=torch.uint8).numpy()
    for name, count in rows.items():
        writer.add_tensor(
            f"{name}.weight", blocks[:count], raw_dtype=gguf.GGMLQuantizationType.Q4_K
        )
    for name in norms:
        writer.add_tensor(f"{name}.weight", torch.ones(width).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's counters")
def test_the_peak_of_memory_is_near_the_files_size(tmp_path):
    write_large(tmp_path / "a.gguf")
    load(FILES, gguf_file="llama.gguf")  # for the imports
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    load(tmp_path, gguf_file="a.gguf")
    assert resident("VmHWM") - before < 1.3 * (tmp_path / "a.gguf").stat().st_size


NAME = "blk.0.attn_k.weight"


@pytest.fixture(scope="module")
def places():
    """In qwen2.gguf, where one tensor's dimensions, type and blocks are."""
    (tensor,) = (t for t in gguf.GGUFReader(FILES / "qwen2.gguf").tensors if t.name == NAME)
    dims = tensor.field.offset + 8 + len(NAME) + 4
    return {"columns": dims, "rows": dims + 8, "type": dims + 16, "blocks": tensor.data_offset}


def load_changed(tmp_path, change):
    (tmp_path / "a.gguf").write_bytes(change((FILES / "qwen2.gguf").read_bytes()))
    return load(tmp_path, gguf_file="a.gguf")


@pytest.mark.parametrize(
    ("place", "new", "text"),
    [
        ("columns", struct.pack("<Q", 48), "is not whole Q4_0 blocks"),
        ("rows", struct.pack("<Q", 16), r"it holds \[16, 64\], and .* needs \[32, 64\]"),
        ("rows", struct.pack("<Q", 2**60), "is truncated"),
        ("type", struct.pack("<I", 8), "overlap"),
        ("type", struct.pack("<I", 999), "its type, 999, is unknown"),
        ("blocks", struct.pack("<e", float("nan")), "has no finite scale"),
        ("blocks", None, "is truncated"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, places, place, new, text):
    def change(data):
        start = places[place]
        return data[: start + 1] if new is None else data[:start] + new + data[start + len(new) :]

    with pytest.raises(gr.InvalidRequest, match=f"{NAME}: gguf checkpoint: .*{text}"):
        load_changed(tmp_path, change)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda data: b"", "its header is truncated or damaged"),
        (lambda data: data[:1000], "its header is truncated or damaged"),
        (lambda data: b"PK" + data, "magic"),
        (lambda data: data.replace(b"qwen2", b"mamba"), "it is a mamba, and not one of llama, "),
        (lambda data: data.replace(b"block_count", b"block_other"), "has no block_count"),
        (lambda data: data.replace(b"attn_k.bias", b"attn_x.bias"), "blk.0.attn_x.bias: gguf"),
        (lambda data: data.replace(b"attn_k.bias", b"attn_v.bias"), "attn_v.bias: gguf"),
        (
            lambda data: data.replace(b"block_count\4\0\0\0\1", b"block_count\4\0\0\0\2"),
            "model.layers.1.input_layernorm.weight",
        ),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, change, text):
    with pytest.raises(gr.InvalidRequest, match=re.escape(text)):
        load_changed(tmp_path, change)


def test_unknown_metadata_is_named(tmp_path):
    with pytest.warns(gr.RouterWarning, match=r"has qwen2\.rope\.freq_else, which"):
        load_changed(tmp_path, lambda data: data.replace(b"freq_base", b"freq_else"))
