"""The `vllm` command, with stand-ins for its CPU kernels. Its processes import this file again.

It prints a line for each kernel that the router checks, so a test can see when that was.
"""

import os

import pytest

import vllm_fixtures  # noqa: F401  It sets vLLM's variables.

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"

import vllm_stand_ins
from gemm_router.routing.plan.checking import Check


def announced(check, *arguments, run=Check.run):
    print("gemm_router checks", check.problem, flush=True)
    run(check, *arguments)


vllm_stand_ins.install(pytest.MonkeyPatch())
Check.run = announced

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
