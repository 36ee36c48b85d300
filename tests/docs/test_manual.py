"""The manual's snippets run, its links lead somewhere, and what it names is in the code."""

import ast
import fnmatch
import functools
import importlib.util
import inspect
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import typing

import pytest
import typer

import gemm_router as gr
import gemm_router_sglang
import gemm_router_transformers
import gemm_router_vllm
from doubles import Compiled
from gemm_router import cli, kit, testing
from gemm_router.cli import shapes
from gemm_router.cli.options import ACTIVATIONS
from gemm_router.device.absent import ABSENT, CPUS
from gemm_router.settings import PREFIX, SETTABLE, Settings
from gemm_router.spec.formats import ACT_QUANTS, FORMATS
from gemm_router.tuning import contest, timer
from gemm_router_serving import QUANTIZE
from gemm_router_serving.checkpoint import Checkpoint, refusing
from gemm_router_transformers.quantizer import RouterConfig
from manual import NAMES, ROOT, Page, spans_of, text_of

# The lines that are not run here, and why. Their names are still checked.
NOT_RUN = {
    "make test-quick": "it runs this file",
    "gemm-router * --model *": "it needs the hub; test_model.py runs it on folders",
    "make demo": "test_examples.py runs its script",
    "torchrun *": "it needs several ranks; test_ranks.py runs both examples",
    "vllm serve *": "it needs vLLM; `make test-vllm` parses the line and starts that engine",
    "sglang serve *": "it needs SGLang; `make test-sglang` parses the line",
    "pip install .[[]*": "it downloads gigabytes; `make test-vendors` installs each extra",
    "pip install . pytest": "test_plugin_kit.py installs the example",
    "pytest": "test_plugin_kit.py runs the example's tests",
    "gemm-router selftest --backend triton *": "it needs a GPU",
}
SHORTENED = {"gemm-router selftest": "--seconds 1 --jobs 1"}

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BACKENDS = PROJECT["entry-points"]["gemm_router"].keys()
COMMAND = typer.main.get_command(cli.app)
MODULES = {"gr": gr, "gemm_router": gr, "kit": kit, "QTensor": gr.QTensor}
MODULES["gemm_router_transformers"] = gemm_router_transformers
PAGES = {name: Page(name) for name in NAMES}


def pages(wanted=lambda page: True, marks=lambda page: ()):
    return pytest.mark.parametrize(
        "page",
        [
            pytest.param(page, id=name, marks=marks(page))
            for name, page in PAGES.items()
            if wanted(page)
        ],
    )


def is_run(words):
    return not any(fnmatch.fnmatchcase(" ".join(words), pattern) for pattern in NOT_RUN)


def flags_of(command):
    own = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
    below = [flags_of(one) for one in getattr(command, "commands", {}).values()]
    return {flag for flag in own.union(*below) if flag.startswith("--")}


@pytest.fixture
def folder(tmp_path, monkeypatch, shared_cache):
    """A folder to work in, with a cache that holds only the trials' verdicts."""
    (cache := tmp_path / "cache").mkdir(0o700)
    if (shared_cache / "trials").exists():
        shutil.copytree(shared_cache / "trials", cache / "trials")
    gr.configure(cache_dir=cache)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timer, "COLD_BYTES", 1 << 16)
    monkeypatch.setattr(contest, "_MOST_ROUNDS", 2)  # who wins does not matter here
    return tmp_path


def cost_of_python(page):
    code = "".join(page.blocks("python"))
    marks = {"HuggingFaceTB/": pytest.mark.network, "Conformance": pytest.mark.slow}
    return [mark for word, mark in marks.items() if word in code]


@pages(lambda page: page.blocks("python"), cost_of_python)
def test_its_python_runs(page, folder):
    names = {"__name__": "snippet"}
    for block in page.blocks("python"):
        exec(block, names)
    for value in names.values():
        if isinstance(value, type) and testing.Conformance in value.__bases__:
            cases = (*value.extra_cases, *testing.all_cases())
            assert sum(bool(testing.run_case(value.backend, case)) for case in cases) > 1


@pytest.mark.slow
@pages(lambda page: any(map(is_run, page.commands())))
@pytest.mark.usefixtures("matplotlib")
def test_its_commands_run(page, folder, command, register, monkeypatch):
    """`serve.py` is the README's snippet, and a double stands for the backends that compile."""
    (folder / "serve.py").write_text(PAGES["README.md"].blocks("python")[0])
    (folder / "layers.csv").write_text("".join(page.blocks("csv")))
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    register(Compiled(folder))
    for words in filter(is_run, page.commands()):
        line = " ".join(words)
        if words[0] == "gemm-router":
            status, out, error = command(f"{' '.join(words[1:])} {SHORTENED.get(line, '')}")
            assert status == 0 and out and "warning" not in error, (line, error)
        else:
            setting, program, *rest = words
            assert program == "python", f"{line} is neither run nor in NOT_RUN"
            variables = os.environ | dict([setting.split("=")])
            subprocess.run([sys.executable, *rest], env=variables, check=True)


def test_every_block_and_every_exception_is_accounted_for():
    blocks = [node for page in PAGES.values() for node in page.nodes("fence", "code_block")]
    assert {node.info for node in blocks} == {"python", "sh", "csv", "json", "text"}
    lines = [" ".join(words) for page in PAGES.values() for words in page.commands()]
    assert [
        pattern for pattern in (*NOT_RUN, *SHORTENED) if not fnmatch.filter(lines, pattern)
    ] == []


def check_line(words):
    """A whole line of shell, or the start of one in a sentence."""
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    scripts = [word for word in words if re.fullmatch(r"(benchmarks|examples)/\S+\.py", word)]
    match words:
        case "gemm-router", name, *rest:
            assert flags <= flags_of(COMMAND.commands[name])
            for flag, value in itertools.pairwise(rest):
                assert flag != "--backend" or value in (*BACKENDS, "mine")
                assert flag != "--device" or not gr.probe(value).present
        case "make", target, *variables:
            makefile = (ROOT / "Makefile").read_text()
            assert re.search(rf"^([\w-]+ )*{target}( [\w-]+)*:(?!=)", makefile, re.MULTILINE)
            assert all(f"$({one.partition('=')[0]})" in makefile for one in variables)
        case "pip", "install", requirement if "[" in requirement:
            assert set(re.findall(r"\w+", requirement)) <= PROJECT["optional-dependencies"].keys()
        case "python", "-m", module:
            assert importlib.util.find_spec(module)
        case _ if scripts:
            source = (ROOT / scripts[0]).read_text()
            after = words[words.index(scripts[0]) + 1 :]
            assert all(f'"{word}"' in source for word in after if word in flags)


def check_python(span):
    """A dotted name exists, and a call's arguments fit its signature."""
    try:
        node = ast.parse(span, mode="eval").body
    except SyntaxError:
        return
    first, *rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).split(".")
    if first in MODULES and rest and all(map(str.isidentifier, rest)):
        found = functools.reduce(getattr, rest, MODULES[first])
        if isinstance(node, ast.Call):
            keywords = {keyword.arg: None for keyword in node.keywords}
            given = [one for one in node.args if ast.unparse(one) != "..."]
            inspect.signature(found).bind_partial(*given, **keywords)


@pages()
def test_what_it_names_exists(page):
    for words in (*page.commands(), *map(str.split, page.spans)):
        check_line(words)
    for span in page.spans:
        check_python(span)
    for path in re.findall(r"(?<![\w/.])(?:benchmarks|examples|tests|\.ci)/[\w/.]*\w", page.text):
        assert (ROOT / path).exists()
    for name in re.findall(r"`(test_\w+\.py)`", page.text):
        assert any((ROOT / "tests").rglob(name)), name
    for name in re.findall(rf"{PREFIX}(\w+)", page.text):
        assert name.lower() in SETTABLE or PREFIX + name == QUANTIZE
    for extra in re.findall(r"`(\w+)`\s+extra\b", page.text):
        assert extra in PROJECT["optional-dependencies"]


@pages()
def test_its_links_lead_somewhere(page):
    for node in page.nodes("link", "image"):
        link = node.attrs.get("href") or node.attrs["src"]
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            assert target.exists() and (not anchor or anchor in Page(target).anchors()), link


def test_the_readme_lists_every_page_and_the_backends_page_every_backend():
    links = {node.attrs["href"] for node in PAGES["README.md"].nodes("link")}
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= links
    listed = PAGES["docs/backends.md"].rows("Backend", "For")
    assert {text_of(row[0]) for row in listed} == BACKENDS


@pytest.mark.all_backends
def test_the_readmes_sample_is_what_its_snippet_prints(folder, capsys):
    """The sample leaves rows out, and names the CPU and the instruction set that it came from."""
    page, names = PAGES["README.md"], {}
    exec(page.blocks("python")[0], names)
    best = gr.explain(names["x"], names["q"]).tactic
    if best == "portable":
        pytest.skip("the sample is from a CPU with AVX2")
    (sample,) = page.blocks("text")
    sample = re.sub(r"cpu \(.*\)", lambda _: str(gr.probe("cpu")), sample.replace("avx2", best))
    shown, printed = (  # earlier tests in this process may have checked the other tactics
        [line.replace("not checked yet", "checked").split() for line in text.splitlines()]
        for text in (sample, capsys.readouterr().out)
    )
    assert shown[:3] == printed[:3]
    assert shown == [line for line in printed if line in shown]


@pytest.mark.parametrize(
    ("pattern", "source"), [(r"[\d.]+×", "docs/performance.md"), (r"[\d.]+%", "docs/formats.md")]
)
def test_the_readmes_figures_come_from_a_table(pattern, source):
    cells = " ".join(map(text_of, PAGES[source].nodes("td")))
    quoted = set(re.findall(pattern, PAGES["README.md"].text))
    assert quoted and quoted <= set(re.findall(pattern, cells))


def test_the_messages_under_troubleshooting_are_in_the_code():
    tops = ("gemm_router", "backends", "plugins")
    files = [path for top in tops for path in (ROOT / top).rglob("*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_bytes())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    rows = [
        row for table in PAGES["docs/troubleshooting.md"].nodes("tbody") for row in table.children
    ]
    quoted = [span for row in rows for span in spans_of(row[0])]
    assert quoted and [span for span in quoted if span not in strings] == []


def test_the_commands_and_their_options():
    page = PAGES["docs/command.md"]
    assert sorted(page.column("Command")) == sorted(COMMAND.commands)
    product = [text_of(row[0]) for row in page.rows("Option", "Meaning")]
    assert product == [f"--{name.replace('_', '-')}" for name in shapes.COLUMNS[3:]]
    assert {*shapes.COLUMNS[3:], *ACTIVATIONS} <= set(page.spans)
    assert flags_of(COMMAND) - {"--build"} <= set(page.spans)
    for flags, takers, _ in page.rows("Option", "Commands"):
        named = set(spans_of(takers))
        if text_of(takers).startswith("All but"):
            named = COMMAND.commands.keys() - named
        for flag in spans_of(flags):
            assert named == {n for n, one in COMMAND.commands.items() if flag in flags_of(one)}


@pytest.mark.parametrize(
    "line", ["list-backends", "explain 1 8 8", "bench 1 8 8", "tune 1 8 8", "compile 1 8 8"]
)
def test_the_keys_of_a_commands_json(line, folder, command):
    rows = {text_of(row[0]): row for row in PAGES["docs/command.md"].rows("Command")}
    printed = json.loads(command(f"{line} --json")[1])
    keys = printed[0] if isinstance(printed, list) else printed
    assert list(keys) == spans_of(rows[line.split()[0]][2])


def test_the_settings_and_their_defaults():
    rows = PAGES["docs/usage.md"].rows("Name", "Default")
    defaults = {text_of(name): text_of(default) for name, default, _ in rows}
    assert list(defaults) == SETTABLE == re.findall(r"- `(\w+)`:", gr.configure.__doc__)
    for name, value in Settings()._asdict().items():
        if isinstance(value, bool):
            assert defaults[name] == ("on" if value else "off")


def test_the_glus_parameters_and_defaults():
    for call, _, defaults in PAGES["docs/usage.md"].rows("Class", "Output"):
        name, *parameters = re.findall(r"\w+", text_of(call))
        kind = getattr(gr, name)
        assert [*parameters, "layout"] == list(inspect.signature(kind).parameters)
        assert kind(*ast.literal_eval(f"[{text_of(defaults).partition(';')[0]}]")) == kind()


def test_the_arguments_of_load_and_what_it_saves():
    page = PAGES["docs/transformers.md"]
    _, *named, _ = inspect.signature(gemm_router_transformers.load).parameters
    assert page.column("Argument") == named
    (block,) = page.blocks("json")
    assert json.loads(f"{{{block}}}") == {"quantization_config": RouterConfig().to_dict()}


def test_the_refusal_that_the_vllm_page_quotes():
    name, config = "model.layers.0.self_attn.qkv_proj", {"quant_method": "gptq", "bits": 3}
    with pytest.raises(gr.InvalidRequest) as refused, refusing("gptq", name):
        Checkpoint(config).scheme(name, {})
    assert PAGES["docs/vllm.md"].blocks("text") == [f"{refused.value}\n"]


def test_the_lists_of_formats_architectures_and_tools():
    assert sorted(PAGES["docs/formats.md"].column("Format")) == sorted(FORMATS)
    assert sorted(PAGES["docs/formats.md"].column("act_quant")) == sorted(ACT_QUANTS)
    assert sorted(PAGES["docs/deploying.md"].column("Vendor", "Architectures")) == sorted(
        ABSENT | CPUS
    )
    tools = PAGES["docs/writing-a-backend.md"].column("In gemm_router.kit")
    assert sorted(tools) == sorted(kit.__all__)


def public(module):
    """Each exported class and function, and the methods and properties that we gave the classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isroutine(value) or (inspect.isclass(value) and not typing.get_origin(value)):
            yield name, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            for member, attribute in vars(base).items():
                callable_or_property = inspect.isroutine(attribute) or type(attribute) is property
                ours = base.__module__.startswith("gemm_router") and not member.startswith("_")
                if ours and callable_or_property:
                    yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize(
    "module",
    [gr, kit, testing, gemm_router_sglang, gemm_router_transformers, gemm_router_vllm],
    ids=lambda module: module.__name__,
)
def test_each_public_name_has_a_docstring(module):
    def described(name, value):
        text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
        return text and not text.startswith(f"{name}(")  # as a dataclass makes one up

    lacking = [name for name, value in public(module) if not described(name, value)]
    assert module.__doc__ and not lacking, ", ".join(lacking)
