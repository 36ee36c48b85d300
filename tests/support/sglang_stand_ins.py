"""Importing this, before SGLang, lets SGLang run on a CPU without its kernels or torchvision.

Without AMX, SGLang has torch code for every op of the tested models but a shared expert's gate.
What it imports of those packages raises if it is called. Engines talk only through files and the
loopback address.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

from transformers.utils import is_torchvision_available

os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",  # SGLang would compile some of its small functions
}
ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Absent(type):
    """A name in an absent package. It can be a base class, an annotation or a default."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} has no stand-in")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if f"{name}.".startswith(tuple(f"{package}." for package in ABSENT)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(Absent.__getattr__, Absent(module.__name__, (), {}))


def gate_and_add(x, gate, shared, total):
    total += (x @ gate).sigmoid()[:, None] * shared


def install():
    """Only the models that are tested get imported. SGLang would import hundreds."""
    models = Path(importlib.util.find_spec("sglang").origin).with_name("srt") / "models"
    unused = {file.stem for file in models.glob("*.py")} - {"llama", "qwen2_moe", "gpt_oss"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(sorted(unused))
    from sglang.kernels.ops.elementwise import elementwise

    elementwise.fused_gate_sigmoid_mul_add = gate_and_add


is_torchvision_available()  # transformers remembers the answer
sys.meta_path.insert(0, Finder())
install()
