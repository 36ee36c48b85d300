"""A weight format is one record: nothing else in the core has to learn of it."""

import json
import pickle
import re
import runpy
from unittest import mock

import pytest
import torch
from pydantic import TypeAdapter
from safetensors.torch import load, save

import gemm_router as gr
from doubles import Plain
from gemm_router import kit
from gemm_router.check import quick
from gemm_router.check.operands import Source
from gemm_router.spec.formats import FORMATS, WHOLE
from gemm_router.testing import Case, cases, run_case
from gemm_router.tuning.family import Family
from gemm_router_torch import decoding
from oracle import close, expected
from paths import ROOT
from tests.spec.later_formats import LATER, NF4

pytestmark = pytest.mark.all_backends
later = pytest.mark.parametrize("name", LATER)
each = pytest.mark.parametrize("name", [*LATER, "nf4", "q4_k", "q6_k", "q5_1"])


@pytest.fixture(autouse=True)
def added(isolated, monkeypatch):
    """Add the records, then define each backend anew, as if the table had always held them."""
    for name, form in LATER.items():
        monkeypatch.setitem(FORMATS, name, form)
    for name in ("Cpu", "Torch"):
        gr.unregister_backend(name.lower())
        source = runpy.run_path(f"{ROOT}/backends/gemm_router_{name.lower()}/rules.py")
        gr.register_backend(source[f"{name}Backend"]())


def value(name, parts, row, k):
    """One weight, from the bytes, in Python's own arithmetic."""

    def bits(part, width, index):
        return int.from_bytes(bytes(parts[part][row]), "little") >> width * index & (1 << width) - 1

    def at(part, span):
        return parts[part][row][k // span]

    match name:
        case "nf4_nested":
            scale = at("scales", 64) * at("outer", 256) + parts["offset"][row][0]
            return NF4[bits("codes", 4, k)] * scale
        case "tiled3":
            scale = parts["scales"][row // 128][k // 128]
            return (bits("codes", 3, k) - 3.5) * scale * parts["gains"][row][0]


@pytest.mark.parametrize("name", [*FORMATS, *LATER])
def test_a_record_is_one_that_the_core_can_hold(name):
    form = kit.FORMATS[name]
    assert re.fullmatch(r"\w+", name) and list(form.parts)[:2] == ["codes", "scales"]
    assert form.codes.span == 1 and form.scales.span is None
    assert {*form.scales.dtypes} <= {torch.float32, torch.float16, torch.bfloat16, torch.uint8}
    assert not form.parts.keys() & {"data", "header", "global_scale", "input_scale", "g_idx"}
    for key, part in form.parts.items():
        assert len(part.dtypes) == 1 or key == "scales"
        assert part.span or part.bits == 8
        assert part.default is None or not part.span
    for rows, columns in form.blocks:  # rows are read 128 at a time, and `cat` may part them
        assert (rows == WHOLE or 128 % rows == 0) and (1, columns) in form.blocks
    for option in form.options.values():
        assert {*option.values.values()} <= {None, *form.blocks, *form.parts}
    assert not form.swizzles or (len(form.parts), form.scales.dtypes) == (2, (torch.uint8,))


@later
@pytest.mark.parametrize("shape", [(3, 512), (2, 297), (1, 1), (130, 3), (2, 2, 67)])
def test_it_quantizes_and_dequantizes(name, shape):
    w = torch.randn(shape)
    q = gr.quantize(w, name)
    assert q.shape == w.shape and set(q.parts) == LATER[name].parts.keys() - {"divisors"}
    bound = {"tiled3": 0.3}.get(name, 0.12)
    assert (q.dequantize() - w).norm() < bound * w.norm()
    *_, n, k = shape
    for index, matrix in enumerate(q.dequantize(torch.float64).reshape(-1, n, k)):
        parts = {key: t.reshape(-1, *t.shape[-2:])[index].tolist() for key, t in q.parts.items()}
        want = [[value(name, parts, row, column) for column in range(k)] for row in range(n)]
        torch.testing.assert_close(matrix, matrix.new_tensor(want), rtol=1e-7, atol=0)


def test_its_options_and_their_refusals():
    w = torch.randn(4, 256)
    assert gr.quantize(w, "nf4", group_size=128).parts["scales"].shape == (4, 2)
    with pytest.raises(gr.InvalidRequest, match=r"group_size=16 is not 64, 128 or 32$"):
        gr.quantize(w, "nf4", group_size=16)
    with pytest.raises(gr.InvalidRequest, match="q6_k has no option 'group_size'"):
        gr.quantize(w, "q6_k", group_size=32)


@each
def test_from_parts_checks_every_part(name):
    q = gr.quantize(torch.randn(4, 512), name)
    assert gr.QTensor.from_parts(name, **q.parts)._operand == q._operand
    for key, part in q.parts.items():
        for wrong, text in [
            (part.long(), f"{key} has dtype"),
            (part.repeat(1, 3), "do not fit" if key == "codes" else f"{key} of shape"),
        ]:
            with pytest.raises(gr.InvalidRequest, match=text):
                gr.QTensor.from_parts(name, **{**q.parts, key: wrong})
    for key in list(q.parts)[2:]:
        with pytest.raises(gr.InvalidRequest, match=f"needs the part '{key}'"):
            gr.QTensor.from_parts(name, **{k: t for k, t in q.parts.items() if k != key})
    for more, text in [("zeros", "no part 'zeros'"), ("swizzled", "no swizzled layout")]:
        with pytest.raises(gr.InvalidRequest, match=text):
            gr.QTensor.from_parts(name, **q.parts, **{more: torch.tensor(True)})


def test_signed_scales_are_held_as_bytes():
    q = gr.quantize(torch.randn(4, 256), "q6_k")
    negated = {**q.parts, "scales": -q.parts["scales"].view(torch.int8)}
    assert torch.equal(gr.QTensor.from_parts("q6_k", **negated).dequantize(), -q.dequantize())


def test_a_file_is_held_to_a_parts_limit():
    state = gr.quantize(torch.randn(4, 256), "nf4_nested").state_dict()
    state["scales"][0, 0] = 255
    with pytest.raises(gr.InvalidRequest, match="outside 0 to 254"):
        gr.QTensor.from_state_dict(state)


@each
@pytest.mark.parametrize("rows", [(128, 40), (48, 130)])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_it_joins(name, rows, stack):
    shards = [gr.quantize(torch.randn(*stack, n, 299) * n, name) for n in rows]
    values = torch.cat([shard.dequantize() for shard in shards], -2)
    assert torch.equal(gr.QTensor.cat(shards).dequantize(), values)


@pytest.mark.parametrize("rows", [128, 48])
def test_an_optional_part_is_a_feature_and_a_join_fills_it_in(register, rows):
    x, w = torch.randn(2, 256), torch.randn(rows, 256)
    bare, divided = gr.quantize(w, "tiled3"), gr.quantize(w, "tiled3", divided=True)
    joined = gr.QTensor.cat([bare, divided])
    assert torch.equal(joined.dequantize(), bare.dequantize().repeat(2, 1))
    register(Plain(features={"format:tiled3"}))
    assert gr.explain(x, bare).backend == "mine"
    assert gr.explain(x, joined).rejected["mine"] == "it lacks part:divisors"
    close(gr.route(x, joined), expected(x, joined))


@each
@pytest.mark.parametrize("shape", [(4, 256), (4, 257), (2, 3, 259)])
def test_it_saves_and_loads(name, shape):
    q = gr.quantize(torch.randn(shape), name)
    for back in (
        gr.QTensor.from_state_dict(load(save(q.state_dict()))),
        pickle.loads(pickle.dumps(q)),
    ):
        assert back.format == name and torch.equal(back.dequantize(), q.dequantize())


@later
@pytest.mark.parametrize("m", [2, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_runs_it_and_cpu_refuses_it(name, m, dtype):
    x, q = torch.randn(m, 259).to(dtype), gr.pack(gr.quantize(torch.randn(300, 259), name))
    found = gr.explain(x, q)
    assert (found.backend, found.rejected["cpu"]) == ("torch", f"it lacks format:{name}")
    with mock.patch.object(quick, "reference", wraps=quick.reference) as first_use_check:
        close(gr.route(x, q, activation="silu"), expected(x, q, activation="silu"))
    assert first_use_check.called
    with pytest.raises(gr.NoBackendError, match=f"format:{name}"):
        gr.route(x, q, backend="cpu")


@each
@pytest.mark.parametrize("stack", [(), (2,)])
def test_the_slices_that_torch_decodes_on_a_gpu(name, stack):
    q = gr.quantize(torch.randn(*stack, 300, 256), name)
    parts = decoding.plain_rows(q._operand, q, 128, 300)
    got = decoding.decode(q._operand, parts, torch.bfloat16, float8=True)
    assert torch.equal(got, q.dequantize(torch.bfloat16)[..., 128:, :])


@each
def test_the_first_use_check_catches_a_wrong_kernel_for_it(register, name):
    x, q = torch.randn(2, 256), gr.quantize(torch.randn(16, 256), name)
    register(Plain(features={f"format:{name}"}, spoil=lambda out, *_: out[:, 3].mul_(1.1)))
    with pytest.warns(gr.RouterWarning, match="mine"):
        close(gr.route(x, q), expected(x, q))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "bmg"])
def test_no_gpu_backend_claims_it_but_torch(command, arch):
    status, out, _ = command(f"explain 8 256 256 --format tiled3 --device {arch} --json")
    assert status == 0 and {one["backend"] for one in json.loads(out)["ranking"]} == {"torch"}


@later
def test_torch_conforms_on_the_cases_that_its_record_gives(name):
    weights = [weight for weight in cases._weights() if weight["format"] == name]
    assert len(weights) == 1 + bool(FORMATS[name].options)
    for weight in weights:
        for case in (
            Case(70, 140, 299, **weight),
            Case(5, 16, 64, form="batched", groups=2, **weight),
            Case(9, 16, 64, "f32", form="grouped", groups=3, act_quant="int8", **weight),
        ):
            assert run_case("torch", case)


@pytest.mark.parametrize("name", ["q4_k", "tiled3"])
def test_the_check_makes_a_large_weight_from_a_sample(name):
    weight = Source(Case(1, 1030, 2048, format=name).problem(), seed=0).weight()
    assert gr.QTensor.from_parts(name, **weight.parts)._operand == weight._operand


@each
def test_a_tuning_file_holds_it(name):
    problem, adapter = Case(4, 16, 259, format=name).problem(), TypeAdapter(Family)
    stored = adapter.validate_json(adapter.dump_json(Family.of(problem)))
    assert stored.problem(problem.device).weight == problem.weight


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LATER, "q5_k"])
@pytest.mark.parametrize("k", [257, 259])
def test_it_exports(name, k):
    layer, x = gr.Linear(gr.quantize(torch.randn(16, k), name)), torch.randn(3, k)
    close(torch.export.export(layer, (x,)).module()(2 * x), expected(2 * x, layer.weight))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
def test_from_parts_compiles_around_it(name):
    def product(x, parts):
        return gr.route(x, gr.QTensor.from_parts(name, **parts))

    torch.compiler.reset()
    x, q = torch.randn(3, 512), gr.quantize(torch.randn(16, 512), name)
    function = torch.compile(product, fullgraph=True, dynamic=True, backend="aot_eager")
    close(function(x, dict(q.parts)), expected(x, q))
