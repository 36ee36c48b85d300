"""Writes small quantized models, each beside a dense twin that holds the same values.

compressed-tensors writes its own bytes. The other schemes are written here, after their layouts.
"""

import functools
import json

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

WIDTH, VOCABULARY, E4M3 = 256, 128, torch.float8_e4m3fn
PROJECTIONS = {  # N and K
    "self_attn.q_proj": (256, WIDTH),
    "self_attn.k_proj": (256, WIDTH),
    "self_attn.v_proj": (256, WIDTH),
    "self_attn.o_proj": (WIDTH, 256),
    "mlp.gate_proj": (512, WIDTH),
    "mlp.up_proj": (512, WIDTH),
    "mlp.down_proj": (WIDTH, 512),
}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "attention_bias": True,
    "tie_word_embeddings": False,
    "max_position_embeddings": 64,
}
EXPERTS, INNER = 4, 256
QWEN_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "norm_topk_prob": False,
    "moe_intermediate_size": INNER,
    "shared_expert_intermediate_size": INNER,
}
# The same block, without the norms of queries and keys. SGLang's Qwen3 has no shared expert.
OLDER_QWEN = {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe"}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "intermediate_size": 96,  # three blocks of 32, so the second of two ranks is short
    "head_dim": 64,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "swiglu_limit": 7.0,
    "layer_types": ["full_attention"],
    "dtype": "bfloat16",
}


def dense(w):
    return {"weight": w.bfloat16()}, w.bfloat16().float()


def words(nibbles, order=range(8)):
    runs = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (runs << 4 * torch.arange(8)).sum(-1).int()


def integers(w, g_idx, symmetric, least_zero=6):
    """Codes `[K, N]`, zero points and scales `[groups, N]`, and their weight."""
    shape = (int(g_idx.max()) + 1, len(w))
    zeros = torch.full(shape, 8) if symmetric else torch.randint(least_zero, 11, shape)
    scales = (w.std() * (0.3 + 0.2 * torch.rand(shape))).bfloat16().half()
    codes = ((w.T / scales[g_idx]).round() + zeros[g_idx]).clamp(0, 15)
    return codes, zeros, scales, ((codes - zeros[g_idx]) * scales[g_idx]).T


def gptq(w, group=64, act_order=False, symmetric=True, short_by=1, least_zero=6):
    k, same_inputs = w.shape[1], torch.Generator().manual_seed(1)
    g_idx = (torch.randperm(k, generator=same_inputs) if act_order else torch.arange(k)) // group
    codes, zeros, scales, values = integers(w, g_idx, symmetric, least_zero)
    entries = {"qweight": words(codes.T).T, "qzeros": words(zeros - short_by), "scales": scales}
    return entries | {"g_idx": g_idx.int()}, values


def awq(w):
    codes, zeros, scales, values = integers(w, torch.arange(w.shape[1]) // 128, False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}, values


def fp8(w, span=None, name="weight_scale", view=lambda scale: scale.reshape(()), static=False):
    rows, columns = (span or w.shape)[0], min((span or w.shape)[1], w.shape[1])
    blocks = w.view(len(w) // rows, rows, -1, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scale).to(E4M3)
    entries = {"weight": codes.view(w.shape), name: view(scale)}
    extra = {"input_scale": 0.05 + 0.01 * torch.rand(())} if static else {}
    return entries | extra, (codes.float() * scale).view(w.shape)


def modelopt_nvfp4(w):
    codes = torch.randint(16, w.shape)
    scales = (100 + 100 * torch.rand(len(w), w.shape[1] // 16)).to(E4M3)
    outer = w.std() / 400
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[codes] * scales.float().repeat_interleave(16, 1) * outer
    return {
        "weight": (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": outer,
        "input_scale": 0.01 + 0.001 * torch.rand(()),
    }, values


def modelopt_mxfp8(w):
    powers = torch.randint(-12, -9, (len(w), w.shape[1] // 32))
    scales = powers.float().exp2().repeat_interleave(32, 1)
    codes = (w / scales).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": (powers + 127).byte()}, codes.float() * scales


def compressed_act_order():
    """compressed-tensors no longer writes it."""
    config = compressed("W4A16")[0]
    config["config_groups"]["all"]["weights"]["actorder"] = "group"

    def write(w):
        old, values = gptq(w, group=128, act_order=True)
        entries = {"weight_packed": old["qweight"].T, "weight_scale": old["scales"].T}
        return entries | {
            "weight_g_idx": old["g_idx"],
            "weight_shape": torch.tensor(w.shape),
        }, values

    return config, write


def compressed(preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments, inputs = scheme.weights, scheme.input_activations
    storage = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(storage)

    @torch.compiler.set_stance("force_eager")  # it would compile its rounding to FP4
    def write(w):
        (n, k), state = w.shape, {"weight": w}
        size = arguments.group_size if (arguments.group_size or 0) > 0 else k
        blocks = {
            "tensor": w.view(1, -1),
            "block": w.view(n // 128, 128, k // 128, 128).transpose(1, 2).flatten(2),
        }.get(arguments.strategy, w.view(n, -1, size))
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(w.min(), w.max())
        scale, zero = calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), arguments, state.get("weight_global_scale")
        )
        if storage == "pack-quantized":
            scale = scale.bfloat16().float()  # as a bfloat16 model has them
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        entries = compressor.compress(state, scheme)
        values = compressor.decompress(dict(entries), scheme)["weight"].float()
        if inputs and inputs.dynamic == "local":
            entries["input_global_scale"] = 100 + 10 * torch.rand(1)
        elif inputs and not inputs.dynamic:
            entries["input_scale"] = 0.05 + 0.01 * torch.rand(1)
        return entries, values

    groups = {"all": scheme.model_dump(mode="json")}
    config = {"format": storage, "config_groups": groups, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors"} | config, write


def modelopt(algorithm, group_size=None):
    """As hf_quant_config.json has it."""
    inner = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    inner |= {"group_size": group_size} if group_size else {}
    return {"quant_method": "modelopt", "quantization": inner}


part = functools.partial
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCK = (128, 128)

# Each has its config, its writer, the format that it must load as, and its `act_quant`.
SCHEMES = {
    "dense": (None, dense, "bf16", None),
    "gptq": (GPTQ, gptq, "int4", None),
    "gptq-rows": (GPTQ | {"group_size": -1}, part(gptq, group=512), "int4", None),
    "gptq-act-order": (GPTQ | {"desc_act": True}, part(gptq, act_order=True), "int4", None),
    "gptq-v2": (
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        part(gptq, symmetric=False, short_by=0),
        "int4",
        None,
    ),
    "awq": (AWQ, awq, "int4", None),
    "fp8-static": (FP8 | {"activation_scheme": "static"}, part(fp8, static=True), "fp8", "fp8"),
    "fp8-block": (
        FP8 | {"weight_block_size": BLOCK},
        part(fp8, span=BLOCK, name="weight_scale_inv", view=lambda s: s[:, 0, :, 0]),
        "fp8_block",
        "fp8_block",
    ),
    "modelopt-fp8": (modelopt("FP8"), part(fp8, static=True), "fp8", "fp8"),
    "modelopt-rows": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        part(fp8, span=(1, 512), view=torch.flatten),
        "fp8",
        "fp8",
    ),
    "modelopt-block": (
        modelopt("FP8_PB_WO"),
        part(fp8, span=BLOCK, view=torch.clone),
        "fp8_block",
        "fp8_block",
    ),
    "modelopt-mxfp8": (modelopt("MXFP8", 32), modelopt_mxfp8, "mxfp8", "mxfp8"),
    "modelopt-nvfp4": (modelopt("NVFP4", 16), modelopt_nvfp4, "nvfp4", "nvfp4"),
    "modelopt-nvfp4a16": (modelopt("W4A16_NVFP4", 16), modelopt_nvfp4, "nvfp4", None),
    "W4A16": (*compressed("W4A16"), "int4", None),
    "W4A16-act-order": (*compressed_act_order(), "int4", None),
    "W4A16_ASYM": (*compressed("W4A16_ASYM"), "int4", None),
    "W8A16": (*compressed("W8A16"), "int8", None),
    "W8A8": (*compressed("W8A8"), "int8", "int8"),
    "FP8": (*compressed("FP8"), "fp8", "fp8"),
    "FP8_DYNAMIC": (*compressed("FP8_DYNAMIC"), "fp8", "fp8"),
    "FP8_BLOCK": (*compressed("FP8_BLOCK"), "fp8_block", "fp8_block"),
    "MXFP8": (*compressed("MXFP8"), "mxfp8", "mxfp8"),
    "MXFP4": (*compressed("MXFP4"), "mxfp4", "mxfp4"),
    "NVFP4": (*compressed("NVFP4"), "nvfp4", "nvfp4"),
}


def tensors_of(scheme, seed=0, left_dense=(), head=False, experts=False):
    """The checkpoint's tensors, and its twin's, whose weights are exact in float32."""
    torch.manual_seed(seed)
    shared = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, WIDTH),
        "model.norm.weight": torch.ones(WIDTH),
        "model.layers.0.input_layernorm.weight": torch.ones(WIDTH),
        "model.layers.0.post_attention_layernorm.weight": torch.ones(WIDTH),
    }
    stored, twin = {}, {}
    shapes = {f"model.layers.0.{name}": shape for name, shape in PROJECTIONS.items()}
    if experts:
        mlp = "model.layers.0.mlp"
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith(mlp)}
        for name in ("shared_expert", *(f"experts.{e}" for e in range(EXPERTS))):
            shapes |= {f"{mlp}.{name}.{part}_proj": (INNER, WIDTH) for part in ("gate", "up")}
            shapes[f"{mlp}.{name}.down_proj"] = (WIDTH, INNER)
        if experts != "older":
            shared |= {f"model.layers.0.self_attn.{x}_norm.weight": torch.ones(64) for x in "qk"}
        # The gates read one input each, so no rounding changes which experts are chosen.
        picks = torch.eye(EXPERTS + 1, WIDTH).split(EXPERTS)
        shared[f"{mlp}.gate.weight"], shared[f"{mlp}.shared_expert_gate.weight"] = (
            pick.clone() for pick in picks
        )
    for name, (n, k) in (shapes | {"lm_head": (VOCABULARY, WIDTH)}).items():
        plain = name.endswith(left_dense) or (name == "lm_head" and not head)
        write = dense if plain else SCHEMES[scheme][1]
        entries, twin[f"{name}.weight"] = write(torch.randn(n, k) / k**0.5)
        stored |= {f"{name}.{entry}": t for entry, t in entries.items()}
        if "self_attn" in name and not (experts and "o_proj" in name):
            shared[f"{name}.bias"] = torch.randn(n).bfloat16() / 4
    return stored | shared, twin | shared


def save(folder, tensors, quantization=None, **changes):
    folder.mkdir(parents=True)
    config = LLAMA | changes | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def write(folder, scheme, **options):
    """Save a checkpoint, and return its folder, its tensors and its twin's."""
    stored, twin = tensors_of(scheme, **options)
    model = {True: QWEN_MOE, "older": QWEN_MOE | OLDER_QWEN}.get(options.get("experts"), {})
    return save(folder, stored, SCHEMES[scheme][0], **model), stored, twin


def gpt_oss_tensors(seed=0):
    """In MXFP4, and its twin's, whose experts are `[E, K, N]`."""
    shared = {name: t for name, t in tensors_of("dense", seed)[0].items() if ".mlp." not in name}
    mlp, inner, stored, twin = "model.layers.0.mlp", GPT_OSS["intermediate_size"], {}, {}
    shared["model.layers.0.self_attn.sinks"] = torch.zeros(4)
    shared[f"{mlp}.router.weight"] = torch.eye(EXPERTS, WIDTH)
    shared[f"{mlp}.router.bias"] = torch.zeros(EXPERTS)
    for name, n, k in (("gate_up_proj", 2 * inner, WIDTH), ("down_proj", WIDTH, inner)):
        name, sizes = f"{mlp}.experts.{name}", torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.randint(16, (EXPERTS, n, k // 32, 32))
        powers = torch.randint(-5, -3, codes.shape[:-1])
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = (powers + 127).byte()
        values = torch.cat([sizes, -sizes])[codes] * powers[..., None].exp2()
        twin[name] = values.flatten(2).mT.bfloat16()
        shared[f"{name}_bias"] = torch.randn(EXPERTS, n).bfloat16()
    return stored | shared, twin | shared


def write_gpt_oss(folder, format):
    """Save it in `mxfp4` or in `bf16`, and return the folder and the twin's tensors."""
    stored, twin = gpt_oss_tensors()
    if format == "bf16":
        return save(folder, twin, **GPT_OSS), twin
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    return save(folder, stored, config, **GPT_OSS), twin
