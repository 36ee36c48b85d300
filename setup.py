"""Builds the CPU kernels, and the fast path for cache hits."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCE = "backends/gemm_router_cpu/csrc"
KERNELS = "gemm_router_cpu._native"
DIRECT = ["-fno-plt"] if sys.platform == "linux" else []  # a small call makes many into Python

# Each is optional: without a compiler the package still installs, and is slower.
SHARED: dict[str, Any] = {
    "define_macros": [("Py_LIMITED_API", "0x030B0000")],
    "py_limited_api": True,
    "optional": True,
}


class Build(build_ext):  # type: ignore[misc]
    """Compiles on every core. setuptools itself gives a whole extension only one."""

    def build_extensions(self) -> None:
        serial = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: serial([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        if extension.name == KERNELS:
            # torch bundles libgomp under the system's soname, so on Linux the kernels share its
            # threads. Elsewhere OpenMP would be a second runtime, and they use a pool of their own.
            threads = "-fopenmp" if sys.platform == "linux" and self._has_openmp() else "-pthread"
            extension.extra_compile_args += ["-fopenmp-simd", threads]
            extension.extra_link_args += [threads]
        super().build_extension(extension)

    def _has_openmp(self) -> bool:
        with TemporaryDirectory() as folder:
            source = Path(folder, "openmp.cpp")
            source.write_text("#include <omp.h>\n", encoding="utf-8")
            try:
                self.compiler.compile([str(source)], output_dir=folder, extra_postargs=["-fopenmp"])
            except CCompilerError:
                return False
        return True


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(
            KERNELS,
            sources=sorted(glob(f"{SOURCE}/**/*.cpp", recursive=True)),
            depends=sorted(glob(f"{SOURCE}/**/*.h", recursive=True)),
            include_dirs=[SOURCE],
            extra_compile_args=[
                "-std=c++17",
                "-O2",
                "-g0",
                "-Wno-maybe-uninitialized",  # GCC 12 says it of its own AVX-512 headers
                "-fvisibility=hidden",
                *DIRECT,
            ],
            **SHARED,
        ),
        Extension(
            "gemm_router.routing.dispatch._fast_path",
            sources=["gemm_router/routing/dispatch/_fast_path.c"],
            depends=["gemm_router/routing/dispatch/_calls.h"],
            extra_compile_args=DIRECT,
            **SHARED,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
