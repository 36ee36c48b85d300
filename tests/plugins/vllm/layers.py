"""Loads a model as a worker does, with no engine around it."""

import contextlib

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from tests.plugins.vllm.engines import OPTIONS

FEW = {"max_num_batched_tokens": 1, "max_num_seqs": 1}  # a layer is warmed for each size


@contextlib.contextmanager
def as_rank(folder, rank=0, ranks=1):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(
            ranks, rank, f"file://{folder}/ranks", rank, "gloo"
        )
        distributed.initialize_model_parallel(ranks)
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def load(folder, **options):
    options = OPTIONS | {"quantization": "gemm_router", "skip_tokenizer_init": True} | FEW | options
    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_current_vllm_config(config):
        return get_model(vllm_config=config), config


def reload(model, config, tensors):
    with set_current_vllm_config(config):
        reload_weights(config, model, iter(tensors.items()), None, True)


def experts_of(model):
    return model.model.layers[0].mlp.experts.routed_experts


def block_of(model, config):
    """The model's block of experts, as a function, and the packed experts in it."""

    def run(x):
        with set_forward_context(None, config):
            return model.model.layers[0].mlp(x)

    return run, experts_of(model).quant_method.experts.packed
