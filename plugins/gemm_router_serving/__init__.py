"""What the plugins for vLLM and SGLang share. It is private, and imports neither engine.

Every process of an engine imports this file and `hooks`, so they import nothing of the router.
"""

NAME = "gemm_router"  # the value of `--quantization`
QUANTIZE = "GEMM_ROUTER_QUANTIZE"  # the variable that asks to quantize while loading
