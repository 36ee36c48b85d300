"""Starts small engines in this process."""

import contextlib
import gc

from vllm import LLM, SamplingParams

OPTIONS = {
    "dtype": "bfloat16",
    "distributed_executor_backend": "uni",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "enable_prefix_caching": False,
    "max_model_len": 64,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.05,
}


@contextlib.contextmanager
def engine(model, **options):
    llm = LLM(str(model), **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.freeze()  # again, since a shutdown undoes it


def generate(llm, prompts, count=8, **options):
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    results = llm.generate(prompts, sampling, use_tqdm=False, **options)
    return [list(result.outputs[0].token_ids) for result in results]
