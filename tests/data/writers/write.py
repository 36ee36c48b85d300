"""Has the real writers quantize a tiny random Llama on a CPU, into the folders beside this file.

usage: TORCHDYNAMO_DISABLE=1 GPTQMODEL_CPU_WORKERS=2 write.py [hadamard] FOLDER...

It was run with gptqmodel 7.7.0, auto-round 0.16.1, autoawq 0.2.7, nvidia-modelopt 0.49.0 and
bitsandbytes 0.51.0. Each folder gets `logits.safetensors`, which holds what the writer's own code
computes for `IDS`: `weights` with the inputs of its layers left as they are, and for ModelOpt
`inputs` with those rounded too.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

Auto = transformers.AutoModelForCausalLM
VOCABULARY = 32
IDS = torch.arange(3, 15)[None] * 7 % VOCABULARY
CALIBRATION = torch.randint(4, VOCABULARY, (8, 256), generator=torch.manual_seed(1)).tolist()
KEPT = ("config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors")


def write_dense(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        pad_token_id=0,
    )
    model = Auto.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # so that the inputs' columns differ in size, as calibration expects
            parameter.data.uniform_(0.2, 2)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, "t3")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="t0", eos_token="t2"
    ).save_pretrained(folder)


@torch.no_grad()
def logits(model):
    return model(IDS).logits.float()


def gptqmodel(dense, out, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(dense, config)
    data = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in CALIBRATION]
    with mock.patch.object(torch.Tensor, "cuda", lambda self: self):  # which its rotation calls
        model.quantize(data, batch_size=8)
    model.save(out)
    return {"weights": logits(GPTQModel.load(out, device="cpu", backend=BACKEND.GPTQ_TORCH).model)}


def autoround(dense, out, format="auto_round", **options):
    from auto_round import AutoRound

    options |= {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(dense)
    rounder = AutoRound(
        Auto.from_pretrained(dense), tokenizer, group_size=32, device_map="cpu", **options
    )
    rounder.quantize_and_save(out, format=format)
    written = next(Path(out).rglob("config.json")).parent  # it may add a folder of its own
    if written != Path(out):
        shutil.copytree(written, out, dirs_exist_ok=True)
    backend = transformers.AutoRoundConfig(backend="torch")
    model = Auto.from_pretrained(out, device_map="cpu", quantization_config=backend)
    return {"weights": logits(model)}


def autoawq(dense, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(
        dense, torch_dtype=torch.bfloat16, trust_remote_code=False
    )
    # It keeps `.cpu()` of each weight to undo its search with, and on a CPU that is no copy.
    with mock.patch.object(torch.Tensor, "cpu", lambda self: self.clone()):
        model.quantize(
            transformers.AutoTokenizer.from_pretrained(dense),
            {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"},
            calib_data=[CALIBRATION[0][:128]],
            max_calib_seq_len=128,
            apply_clip=False,
        )
    model.save_quantized(out)
    state = load_file(f"{out}/model.safetensors")
    for stem in [key.removesuffix("qweight") for key in state if key.endswith("qweight")]:
        codes, zeros, scales = (state.pop(stem + name) for name in ("qweight", "qzeros", "scales"))
        state[f"{stem}weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, 32).T
    twin = Auto.from_pretrained(dense, dtype=torch.float32)
    twin.load_state_dict(state)
    return {"weights": logits(twin)}


def modelopt(dense, out, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import unified_export_hf as export

    config = copy.deepcopy(getattr(mtq, preset))
    for rule in config["quant_cfg"]:
        if (sizes := (rule.get("cfg") or {}).get("block_sizes", {})).get(-1) == 128:
            sizes[-1] = 32
    model = Auto.from_pretrained(dense, dtype=torch.float32)
    for parameter in model.parameters():  # its simulation and its export break ties differently
        parameter.data *= 1 + torch.rand_like(parameter) / 256
    model = mtq.quantize(model, config, lambda model: model(torch.tensor(CALIBRATION[:1])))
    with torch.no_grad():  # the export begins with this, which changes the scales
        export.requantize_resmooth_fused_llm_layers(model)
    found = {"inputs": logits(model)}
    inputs = [m for n, m in model.named_modules() if n.endswith("input_quantizer") and m.is_enabled]
    for quantizer in inputs:
        quantizer.disable()
    found["weights"] = logits(model)
    for quantizer in inputs:
        quantizer.enable()
    with torch.inference_mode():
        export.export_hf_checkpoint(model, export_dir=out)
    return found


def bitsandbytes(dense, out, **options):
    from bitsandbytes import functional, nn

    config = transformers.BitsAndBytesConfig(**options)
    model = Auto.from_pretrained(dense, quantization_config=config, device_map="cpu")
    model.save_pretrained(out)
    twin = Auto.from_pretrained(dense, dtype=torch.float32)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear4bit):
            layer.quant_state.dtype = torch.float32
            values = functional.dequantize_4bit(layer.weight.data, layer.quant_state)
            twin.get_submodule(name).weight.data = values
        elif isinstance(layer, nn.Linear8bitLt):
            values = functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
            twin.get_submodule(name).weight.data = values
    return {"weights": logits(twin)}


def write_hadamard():
    """GPTQModel's transform of one vector, times the root of its width, for each of its orders."""
    from gptqmodel.quantization.rotation.hadamard_utils import get_hadK, matmul_hadU

    found = {"x": torch.randint(-99, 99, (1024,), generator=torch.manual_seed(0)).short()}
    for width in (64, 384, 20, 224, 72, 160, 104, 120, 216, 280, 312, 688):
        rotated = matmul_hadU(found["x"][None, :width].double())[0] * width**0.5
        found[str(get_hadK(width)[1])] = rotated.round().short()
    save_file(found, Path(__file__).parent / "hadamard.safetensors")


MIXED = {"model.layers.0.self_attn.o_proj": {"bits": 8}, "v_proj": {"bits": 16}}
FOLDERS = {
    "gptqmodel-act-order": partial(gptqmodel, sym=False, desc_act=True, act_group_aware=False),
    "gptqmodel-int8": partial(
        gptqmodel, bits=8, sym=False, dynamic={r"+:.*mlp\.": {"sym": True, "group_size": 64}}
    ),
    "gptqmodel-rotation": partial(gptqmodel, rotation="hadamard"),
    "autoround-mixed": partial(autoround, layer_config=MIXED),
    "autoround-asymmetric": partial(autoround, sym=False, layer_config=MIXED),
    "autoawq": autoawq,
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-int4-awq": partial(modelopt, preset="INT4_AWQ_CFG"),
    "modelopt-smoothquant": partial(modelopt, preset="INT8_SMOOTHQUANT_CFG"),
    "bitsandbytes-nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-int8": partial(bitsandbytes, load_in_8bit=True),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "hadamard":
            write_hadamard()
            continue
        with tempfile.TemporaryDirectory() as dense, tempfile.TemporaryDirectory() as out:
            write_dense(dense)
            found = FOLDERS[name](dense, out)
            (folder := Path(__file__).parent / name).mkdir(exist_ok=True)
            save_file(found, folder / "logits.safetensors")
            for file in Path(out).iterdir():
                if file.name in KEPT:
                    shutil.copyfile(file, folder / file.name)
