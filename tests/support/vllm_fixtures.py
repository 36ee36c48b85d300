"""For the tests marked `vllm`, which need the environment that .ci/engine.sh makes."""

import os
from importlib.util import find_spec

import pytest

# vLLM reads these when it is imported. Engines run in this process, and talk only over loopback.
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
if find_spec("vllm"):
    os.environ |= VARIABLES


@pytest.fixture(scope="module", autouse=True)
def vllm_if_marked(request):
    if request.node.get_closest_marker("vllm"):
        request.getfixturevalue("vllm_on_cpu")


@pytest.fixture(scope="session")
def vllm_on_cpu(tmp_path_factory):
    import vllm_stand_ins

    with pytest.MonkeyPatch.context() as patch:
        for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"):
            patch.setenv(name, str(tmp_path_factory.mktemp("vllm")))
        vllm_stand_ins.install(patch)
        patch.setattr("gemm_router_vllm.stock.has_amx", lambda: False)
        yield


@pytest.fixture(scope="module")
def marlin_ops():
    """Asked to load one of the wheel's CUDA extensions, torch gets the double's ops."""
    import torch

    from marlin_double import OPS, define, extension

    namespaces, libraries = {str(extension(name)): name for name in OPS}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops, "load_library", lambda p: libraries.append(define(namespaces[p])))
        yield
    for library in libraries:
        library._destroy()
