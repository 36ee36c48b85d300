"""Has llama.cpp's converter and quantizer write tiny random models, beside this file.

usage: write.py LLAMA_CPP [NAME...]

LLAMA_CPP is its source, with shared libraries and llama-quantize in build/bin. It was run with the
one in llama-cpp-python 0.3.36. logits.safetensors holds what llama.cpp computes for `IDS` from each
file's weights, expanded to float32 so that it does not round the layers' inputs.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE, VOCABULARY = Path(__file__).parent, 48
IDS = [index * 7 % VOCABULARY for index in range(3, 15)]
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each has its model type, its config, and the arguments of llama-quantize.
MODELS = {
    "llama": (
        "llama",
        {
            "hidden_size": 256,
            "head_dim": 16,
            "attention_bias": True,
            "tie_word_embeddings": False,
            "rope_parameters": LLAMA3 | {"rope_theta": 5e5, ORIGINAL: 8192},
        },
        "--tensor-type attn_v=iq3_s --tensor-type ffn_up=q5_k Q4_K_M",
    ),
    "qwen2": (
        "qwen2",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e3,
                "factor": 4.0,
                ORIGINAL: 4096,
            }
        },
        "Q4_0",
    ),
    "qwen3": ("qwen3", {"head_dim": 8}, "--token-embedding-type bf16 IQ4_NL"),
    "gemma3": (
        "gemma3_text",
        {
            "hidden_size": 32,
            "head_dim": 8,
            "query_pre_attn_scalar": 8,
            "num_hidden_layers": 6,
            "sliding_window": 4,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
            },
        },
        "Q5_0",
    ),
    "mixtral": (
        "mixtral",
        EXPERTS | {"rope_parameters": LLAMA3 | {"rope_theta": 1e3, ORIGINAL: 16}},
        "--keep-split Q4_1",
    ),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"head_dim": 8, "moe_intermediate_size": 64}, "MXFP4_MOE"),
    "granitemoe": (
        "granitemoe",
        EXPERTS
        | {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
        | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
        "Q8_0",
    ),
}
# For Qwen3-MoE the converter takes only the full vocabularies that it knows by their hashes.
CONVERTER = """
import convert_hf_to_gguf
from conversion.base import TextModel
TextModel._set_vocab_gpt2 = TextModel._set_vocab_sentencepiece
convert_hf_to_gguf.main()
"""
SCORER = r"""
#include <cstdio>
#include <cstdlib>
#include "llama.h"
int main(int argc, char **argv) {
  llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  llama_context_params options = llama_context_default_params();
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = options.n_threads_batch = 1;
  llama_context *context = llama_init_from_model(model, options);
  for (int i = 2; i < argc; i++) {
    llama_token token = atoi(argv[i]);
    if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
    int count = llama_vocab_n_tokens(llama_model_get_vocab(model));
    fwrite(llama_get_logits(context), sizeof(float), count, stdout);
  }
}
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, **options)


def write_dense(folder, kind, changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(mean=float("norm" in name), std=0.3)
    model.save_pretrained(folder)
    pieces, lines = io.BytesIO(), iter(__doc__.lower().replace(".", " ").splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=pieces, vocab_size=VOCABULARY, model_type="bpe"
    )
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())


def write(source, scorer, name, work):
    kind, changes, arguments = MODELS[name]
    *options, mixture = arguments.split()
    write_dense(work, kind, changes)
    split = ["--split-max-tensors", 8] * ("--keep-split" in options)
    converter, quantizer = [sys.executable, "-c", CONVERTER], source / "build/bin/llama-quantize"
    run(*converter, work, "--outfile", work / "a.gguf", "--model-name", name, *split, cwd=source)
    run(quantizer, *options, min(work.glob("a*.gguf")), HERE / f"{name}.gguf", mixture)
    first = min([*HERE.glob(f"{name}.gguf"), *HERE.glob(f"{name}-*.gguf")])
    run(quantizer, "--allow-requantize", first, work / "wide.gguf", "F32")
    raw = bytearray(run(scorer, work / "wide.gguf", *IDS).stdout)
    return torch.frombuffer(raw, dtype=torch.float32).view(1, len(IDS), VOCABULARY)


if __name__ == "__main__":
    source, kept = Path(sys.argv[1]).resolve(), HERE / "logits.safetensors"
    logits = {name: t.clone() for name, t in load_file(kept).items()} if kept.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        scorer, libraries = Path(scratch) / "score", source / "build/bin"
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-Wl,-rpath,{libraries}"]
        flags += [f"-L{libraries}", "-lllama"]
        run("c++", "-x", "c++", "-", "-o", scorer, *flags, input=SCORER.encode())
        for name in sys.argv[2:] or MODELS:
            logits[name] = write(source, scorer, name, Path(scratch) / name)
            save_file(logits, kept)
