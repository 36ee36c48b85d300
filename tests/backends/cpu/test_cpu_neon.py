"""The NEON kernels, cross-compiled and run under qemu. The cases and the reference stay here.

That build has no OpenMP, so these also run the kernels' own pool of threads.
"""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gemm_router as gr
from gemm_router.testing import Case, all_cases, random_cases, run_case
from gemm_router_cpu import library
from gemm_router_cpu.rules import CpuBackend
from paths import ROOT

pytestmark = pytest.mark.arm

SOURCE = ROOT / "backends/gemm_router_cpu/csrc"
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
# Each runs on the oldest CPU that has it, which would stop at any newer instruction.
CPUS = {"neonbf16": "max,sve=off", "neondot": "neoverse-n1", "neon": "cortex-a72"}
# Few rows and many, with zero points, reach each decoder to bf16 in registers and predecoded.
DECODERS = [
    Case(m, 48, 288, format=format, options=options)
    for m in (3, 21)
    for format, options in [
        *((name, ()) for name in ("int4", "int8", "fp8", "mxfp4", "nvfp4")),
        ("int4", (("symmetric", False),)),
    ]
]
CASES = all_cases() + DECODERS + random_cases(2, 40)
# The three differ only in how they multiply bytes and bf16.
BYTES = [case for case in CASES if case.act_quant == "int8"]
BF16 = [case for case in CASES if case.dtype == "bf16" and not (case.act_quant or case.activation)]
RUNS = {"neonbf16": CASES, "neondot": BYTES, "neon": BYTES + BF16}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("an Arm machine runs these kernels itself, in the conformance suite")
    assert shutil.which(COMPILER) and shutil.which(QEMU), "install g++-aarch64-linux-gnu, qemu-user"
    folder = tmp_path_factory.mktemp("neon")
    (others := folder / "others.cpp").write_text(
        '#include "isa/entry.h"\nconst gemm::Isa gemm::kPortable = unavailable("portable");\n'
    )
    entries = [path for path in SOURCE.glob("isa/*/entry.cpp") if path.parent.name != "portable"]
    server = Path(__file__).with_name("kernel_server.cpp")
    sources = [*sorted(entries, reverse=True), SOURCE / "threads/schedule.cpp", server, others]

    def compile(number, source):
        flags = ("-std=c++17", "-O2", "-pthread", f"-I{SOURCE}")
        subprocess.run([COMPILER, *flags, "-c", source, "-o", folder / f"{number}.o"], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile, range(len(sources)), sources))
    link = [COMPILER, "-static", "-pthread", *folder.glob("*.o"), "-o", folder / "server"]
    subprocess.run(link, check=True)
    return folder / "server"


class Remote:
    """Stands for the native module, and has kernel_server.cpp run its kernels."""

    def __init__(self, process):
        self.process = process
        params, operands, *self.names = process.stdout.readline().decode().split()
        self.sizes = int(params), int(operands)

    def instruction_sets(self):
        return self.names

    def plan(self, **fields):
        """`Params` comes first in a plan, and lies alike on both architectures."""
        return library.load().plan(**fields | {"isa": "portable"})[: self.sizes[0]]

    def bind(self, params, names, *helpers):
        def kernel(out, x, weight, extras):
            first, *parts = [name and weight.parts[name] for name in names] or [weight]
            scalar = isinstance(extras.alpha, float)
            alpha, alphas = (extras.alpha, None) if scalar else (1.0, extras.alpha)
            rest = (extras.bias, extras.residual, extras.row_scale, alphas, extras.offsets)
            self.call(params, [out, x, first, *rest, *parts], alpha)

        return kernel

    def call(self, params, tensors, alpha):
        """Whole storages travel, so operands keep their aliasing, alignment and guard bands."""
        memory, starts = bytearray(64), {}

        def place(tensor):
            storage = tensor.untyped_storage()
            if (base := storage.data_ptr()) not in starts:
                memory.extend(bytes((base - len(memory)) % 64))
                starts[base] = len(memory)
                memory.extend(ctypes.string_at(base, storage.nbytes()))
            return starts[base] + tensor.data_ptr() - base

        places = [0 if tensor is None else place(tensor) for tensor in tensors]
        places += [0] * (self.sizes[1] // 8 - 1 - len(places))
        out = tensors[0].untyped_storage()
        header = struct.pack("4q", 3, len(memory), starts[out.data_ptr()], out.nbytes())
        operands = struct.pack(f"{len(places)}qf4x", *places, alpha)
        self.process.stdin.write(header + params + operands + memory)
        self.process.stdin.flush()
        answer = self.process.stdout.read(out.nbytes())
        assert len(answer) == out.nbytes(), f"qemu ended with status {self.process.wait()}"
        ctypes.memmove(out.data_ptr(), answer, len(answer))


@pytest.fixture(scope="module")
def emulated(program, request):
    command = [QEMU, "-cpu", CPUS[request.param], program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        backend, remote = CpuBackend(), Remote(process)
        backend.native = lambda: remote
        # It has this one and the older ones, and takes no newer one for its own.
        assert remote.names == list(CPUS)[list(CPUS).index(request.param) :]
        yield backend


@pytest.fixture(autouse=True)
def two_threads():
    """The kernels have threads of their own, in place of this folder's fixture."""


@pytest.mark.parametrize(
    ("emulated", "case"),
    [(isa, case) for isa, cases in RUNS.items() for case in cases],
    ids=str,
    indirect=["emulated"],
    scope="module",
)
def test_conformance(emulated, case):
    isa = emulated.native().names[0]
    assert f"cpu/{isa} on plain" in run_case(emulated, case, tactic=isa)


@pytest.mark.parametrize("emulated", CPUS, indirect=True)
def test_the_largest_bytes_do_not_overflow_and_a_row_keeps_its_bits(emulated, register):
    gr.unregister_backend("cpu")
    register(emulated)
    codes = torch.tensor([-128, 127], dtype=torch.int8).repeat(8)[:, None].expand(16, 512)
    weight = gr.QTensor.from_parts("int8", codes.contiguous(), torch.ones(16, 1))
    y = gr.route(torch.full((2, 512), -127.0), weight, act_quant="int8", backend="cpu")
    assert torch.equal(y, (codes.float().sum(1) * -127).expand(2, 16))
    invariant = f"{emulated.native().names[0]}-invariant"
    for format in (None, "int4", "q4_k"):
        assert run_case(emulated, Case(9, 48, 288, format=format), tactic=invariant)
