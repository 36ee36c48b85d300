"""What the compiler must accept or refuse in the CPU kernels' sources."""

import collections
import platform
import re
import shutil
import subprocess
import sysconfig

import pytest

from paths import ROOT

pytestmark = pytest.mark.slow

SOURCE = ROOT / "backends/gemm_router_cpu/csrc"
HEADERS = sorted(str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.h"))
COMPILER = ["c++", "-std=c++17", "-fopenmp", f"-I{sysconfig.get_path('include')}"]
X86 = platform.machine() == "x86_64"
# An instruction set that compiles the code under each of these macros.
HAS = {"GEMM_HAS_INT16_DOT": "avx2", "GEMM_HAS_BF16_DOT": "avx512", "GEMM_HAS_AMX": "avx512"}


def check_syntax(source, *arguments, text=""):
    command = [*COMPILER, "-fsyntax-only", "-I.", *arguments]
    return subprocess.run(command, cwd=source, input=text, capture_output=True, text=True)


def instruction_sets(header):
    """Enough of them to compile every line of a header."""
    *folders, _ = header.split("/")
    if "amx" in folders:
        return {"avx512"}
    if len(folders) == 2:
        return {folders[1]}
    text = (SOURCE / header).read_text()
    return {"portable", *(isa for macro, isa in HAS.items() if f"#ifdef {macro}" in text)}


@pytest.fixture(scope="module")
def system_headers(tmp_path_factory):
    """The system's headers that take nearly all of the time, precompiled."""
    path = tmp_path_factory.mktemp("precompiled") / "system.h"
    path.write_text("#include <algorithm>\n#include <cmath>\n" + "#include <immintrin.h>\n" * X86)
    subprocess.run([*COMPILER, "-xc++-header", path, "-o", f"{path}.gch"], check=True)
    yield path
    shutil.rmtree(path.parent)


@pytest.mark.parametrize(
    ("header", "isa"), [(h, isa) for h in HEADERS for isa in sorted(instruction_sets(h))]
)
def test_a_header_compiles_alone(system_headers, header, isa):
    if not X86 and (isa != "portable" or header == "isa/x86.h"):
        pytest.skip("needs an x86-64 compiler")
    if isa.startswith("neon"):
        pytest.skip("`make test-arm` compiles it")
    flags = ["-include", system_headers, f"-DGEMM_ISA={isa}", "-xc++", "-"]
    result = check_syntax(SOURCE, *flags, text=f'#include "{header}"\n' * 2)
    assert result.returncode == 0, result.stderr


def test_nothing_is_included_inside_a_target_region():
    for header in HEADERS:
        _, *regions = (SOURCE / header).read_text().split("\nGEMM_ISA_BEGIN\n")
        assert not any("#include" in region for region in regions), header


@pytest.mark.parametrize(
    ("enum", "isa", "places"),
    [
        ("WeightType", "portable", {"types.h": 1, "choose_method.h": 1}),
        ("WeightType", "avx2", {"types.h": 1, "choose_method.h": 2}),
        ("WeightType", "avx512", {"types.h": 1, "choose_method.h": 2}),
        ("FloatType", "portable", {"types.h": 2, "floats.h": 3}),
        ("ScaleType", "portable", {"types.h": 2, "scales.h": 3, "act_quant.h": 1}),
        ("QuantType", "portable", {"types.h": 1, "act_quant.h": 1}),
        ("Activation", "portable", {"types.h": 1, "activations.h": 1}),
    ],
)
def test_an_unlisted_type_fails_to_compile_wherever_types_differ(
    system_headers, tmp_path, enum, isa, places
):
    if not X86 and isa != "portable":
        pytest.skip("needs an x86-64 compiler")
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    types, start = source / "common/types.h", f"enum class {enum} {{"
    types.write_text(types.read_text().replace(start, f"{start} kUnlisted,"))
    result = check_syntax(source, "-include", system_headers, f"isa/{isa}/entry.cpp")
    errors = set(re.findall(r"(\w+\.h):(\d+):\d+: error: .*kUnlisted", result.stderr))
    assert result.returncode != 0
    assert collections.Counter(file for file, _ in errors) == places, result.stderr


def test_a_tuning_record_must_be_complete(system_headers, tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    config = source / "isa/portable/config.h"
    config.write_text(re.sub(r"\.register_total_rows = \d+,", "", config.read_text()))
    result = check_syntax(source, "-include", system_headers, "-xc++", "isa/config.h")
    assert result.returncode != 0 and "register_total_rows" in result.stderr, result.stderr


def test_an_activation_with_no_formula_fails_to_compile(system_headers, tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    header = source / "epilogue/activations.h"
    header.write_text(re.sub(r"case Activation::kRelu2: .*", "", header.read_text(), count=1))
    result = check_syntax(source, "-include", system_headers, "-xc++", header)
    assert result.returncode != 0 and re.search(r"error: .*kRelu2", result.stderr), result.stderr
