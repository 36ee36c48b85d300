"""Small random transformers models of several families."""

import torch
import transformers

IDS = torch.arange(3, 27).view(2, 12) * 7 % 96
_COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"mlp_bias": True, "intermediate_size": 256, "head_dim": 64}),
    "qwen2": ("Qwen2ForCausalLM", {"tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", {"head_dim": 32}),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            "head_dim": 32,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "phi3": ("Phi3ForCausalLM", {}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {}),
    "mamba": ("MambaForCausalLM", {}),
    "mixtral": ("MixtralForCausalLM", _EXPERTS),
    "granitemoe": ("GraniteMoeForCausalLM", _EXPERTS),
    "gpt_oss": ("GptOssForCausalLM", _EXPERTS | {"head_dim": 32, "intermediate_size": 96}),
    "llama4": ("Llama4ForCausalLM", _EXPERTS | {"head_dim": 32, "intermediate_size_mlp": 128}),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {
            "layers_block_type": ["attention", "moe"],
            "head_dim": 32,
            "n_routed_experts": 4,
            "moe_intermediate_size": 64,
            "moe_shared_expert_intermediate_size": 64,
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        {
            "head_dim": 32,
            "global_head_dim": 32,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {
            "head_dim": 64,
            "num_experts": 12,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
    ),
}


def tiny(family, **changes):
    """A float32 model in which no weight is negligible and no bias is zero."""
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_COMMON | settings | changes)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 or name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def assert_alike(model, reference):
    """Both are float32, so only the order of the sums differs."""
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4)


def assert_generates_alike(model, reference, length, batch=1, tokens=4, **settings):
    """Each step's logits, after prompts that are padded on the left. `settings` are the model's."""
    ids = torch.randint(3, 96, (batch, length))
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
    both = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    both |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    got, want = model.generate(ids, **both, **settings), reference.generate(ids, **both)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    return got
