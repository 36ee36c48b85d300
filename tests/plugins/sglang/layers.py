"""Loads a model as SGLang's scheduler does, with no engine around it."""

import contextlib
import gc
import os

import sglang_stand_ins  # noqa: F401

# isort: split
import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs

from gemm_router_sglang import stock

OPTIONS = {
    "device": "cpu",
    "dtype": "bfloat16",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "chunked_prefill_size": 1,  # a layer is warmed for each size
    "max_running_requests": 1,
    "max_total_tokens": 256,
}
CPU = torch.device("cpu")

load_plugins()
stock.has_amx = lambda: False
gc.freeze()


@contextlib.contextmanager
def as_rank(folder, rank=0, **options):
    """`folder` holds any model, since SGLang reads one with its options."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/ranks"
    given = ServerArgs(model_path=str(folder), quantization="gemm_router", **OPTIONS | options)
    publish(given, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    bootstrap.init_parallel_runtime(server_args=given, device="cpu", dist_port=0)
    bootstrap.init_layer_runtime(model_config=ModelConfig.from_server_args(given))
    try:
        with torch.no_grad():
            yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        bootstrap.reset_parallel_initialised()
        reset_context()


def configure(folder, quantization="gemm_router"):
    return ModelConfig(str(folder), dtype="bfloat16", quantization=quantization)


def load(folder, quantization="gemm_router", load_format="auto"):
    return get_model(
        model_config=configure(folder, quantization),
        load_config=LoadConfig(load_format=load_format),
        device_config=DeviceConfig("cpu"),
    )


def reload(model, tensors):
    """As `update_weights_from_disk` does."""
    DefaultModelLoader.restore_weights_before_loading(model, CPU)
    copies = ((name, tensor.clone()) for name, tensor in tensors.items())
    DefaultModelLoader.load_weights_and_postprocess(model, copies, CPU)


def block_of(model):
    """The model's block of experts, as a function, and the packed experts in it."""
    block = model.model.layers[0].mlp

    def run(x):
        y = block(x)
        # Where the decoder layer adds up the ranks, the block does not.
        return y if getattr(block, "reduce_results", False) else summed(y)

    return run, block.experts.quant_method.experts.packed


def summed(y):
    torch.distributed.all_reduce(y)
    return y
