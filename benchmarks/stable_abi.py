"""What Python's stable ABI costs a cache hit. It builds the fast path with it and without it."""

import importlib.util
import statistics
import subprocess
import sysconfig
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch

import gemm_router as gr
from gemm_router.routing.dispatch import fast_path
from gemm_router.routing.key import NO_EXTRAS, Options

_CALLS, _ROUNDS = 1000, 201
# The whole API reads tuples and floats in place, and calls without packing the arguments.
_WHOLE_API = """
#include <Python.h>
#define PyTuple_GetItem PyTuple_GET_ITEM
#define PyTuple_SetItem PyTuple_SET_ITEM
#define PyFloat_AsDouble PyFloat_AS_DOUBLE
#define PyObject_CallFunctionObjArgs(f, ...) \\
  ({ PyObject* a[] = {__VA_ARGS__}; PyObject_Vectorcall(f, a, sizeof a / sizeof *a - 1, NULL); })
"""


def build(path: Path, preamble: str) -> Any:
    """That build's `hit`, which reads the guards that the installed one files."""
    source = Path(fast_path.__file__).with_name("_fast_path.c")
    text = f'#define PY_SSIZE_T_CLEAN\n{preamble}\n#include "{source}"'
    flags = ["-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", path], input=text, text=True, check=True)
    spec = importlib.util.spec_from_file_location("_fast_path", path)
    assert spec and spec.loader
    installed, fast_path._native = fast_path._native, importlib.util.module_from_spec(spec)
    try:
        return fast_path._bind()[0]
    finally:
        fast_path._native = installed


def compare(name: str, weight: Any, stable: Any, whole: Any) -> None:
    """Print a row of Markdown. The ratio is the median over rounds that time both."""
    x = torch.randn(1, 32)
    want, call = gr.route(x, weight), (x, weight, NO_EXTRAS, Options())
    assert torch.equal(stable(*call), want) and torch.equal(whole(*call), want)
    timers = [timeit.Timer("f(*call)", globals={"f": f, "call": call}) for f in (stable, whole)]
    rounds = [[one.timeit(_CALLS) / _CALLS * 1e6 for one in timers] for _ in range(_ROUNDS)]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"| {name} | {first:.2f} | {second:.2f} | {ratio:.3f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        limited = build(Path(folder, "stable.so"), "#define Py_LIMITED_API 0x030B0000")
        unlimited = build(Path(folder, "whole.so"), _WHOLE_API)
    print("| 1×32×32 | Stable ABI, µs | Whole API, µs | Ratio |\n|---|--:|--:|--:|")
    dense = torch.randn(32, 32)
    compare("f32", dense, limited, unlimited)
    compare("INT4", gr.pack(gr.quantize(dense, "int4")), limited, unlimited)
