"""Runs vLLM's layers through the router: `vllm serve MODEL --quantization gemm_router`."""

import logging
import os

from gemm_router_serving import NAME, QUANTIZE

__all__ = ["register"]


def register() -> None:
    """Make the option known. vLLM calls this in each of its processes, whether it is on or off."""
    try:
        from vllm.envs import environment_variables
        from vllm.model_executor.layers.quantization import register_quantization_config

        from gemm_router_vllm.config import RouterConfig
    except ImportError as error:
        # A vLLM that is too far from ours to take the option must still start without it.
        log = logging.getLogger(__name__)
        log.warning("--quantization %s needs a hook that this vLLM lacks (%s)", NAME, error)
        return
    register_quantization_config(NAME)(RouterConfig)
    if os.environ.get(QUANTIZE):  # it changes the graph, and vLLM keys its compile cache on these
        environment_variables[QUANTIZE] = lambda: os.environ.get(QUANTIZE)
