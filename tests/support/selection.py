"""Which tests a run takes, by the markers that pyproject.toml lists.

A bare `pytest` leaves out those in `OPT_IN`. Ask for them with `-m`, or by naming their file.
"""

import ast
import importlib
import platform
import re

import pytest

ENVIRONMENTS = {"vendors", "vllm", "sglang"}
OPT_IN = {*ENVIRONMENTS, "arm", "install", "network", "soak"}


def pytest_addoption(parser):
    parser.addoption("--network", action="store_true", help="add the tests that download a model")
    parser.addoption(
        "--strict-imports",
        action="store_true",
        help="fail, and do not skip, if a package is absent",
    )


def asked_for(config):
    """The markers that `-m` names before any `not`."""
    words = re.findall(r"\w+", re.split(r"\bnot\b", config.option.markexpr)[0])
    return {*words, *["network"] * config.option.network}


def file_markers(path):
    """Those in a file's `pytestmark`, read without running imports that may not work here."""
    source = path.read_bytes()
    return {
        name
        for node in (ast.parse(source, path).body if b"pytestmark" in source else ())
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark"
        for name in re.findall(r"pytest\.mark\.(\w+)", ast.unparse(node.value))
    }


def pytest_ignore_collect(collection_path, config):
    """A run imports the files of one environment. pytest never asks about a file that is named."""
    if collection_path.match("test_*.py"):
        markers = file_markers(collection_path)
        foreign = "x86_64" in markers and platform.machine() != "x86_64"
        if foreign or markers & ENVIRONMENTS != asked_for(config) & ENVIRONMENTS:
            return True
    return None


class Module(pytest.Module):
    """Is skipped where another project's package is absent, unless its environment promises it."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__
            if (
                not isinstance(missing, ModuleNotFoundError)
                or missing.name.startswith(("gemm_router", "tests"))
                or self.config.option.strict_imports
                or file_markers(self.path) & ENVIRONMENTS
            ):
                raise
            pytest.skip(f"{self.path.name} needs {missing.name}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(session, config, items):
    unasked, taken, left = OPT_IN - asked_for(config), [], []
    for item in items:
        held_back = any(marker.name in unasked for marker in item.iter_markers())
        (left if held_back and not session.isinitpath(item.path) else taken).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = taken


@pytest.fixture
def matplotlib(pytestconfig):
    """For tests of `--plot`, which imports it only when it draws."""
    strict = pytestconfig.option.strict_imports
    return (importlib.import_module if strict else pytest.importorskip)("matplotlib")
