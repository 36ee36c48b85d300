"""What is particular to the CPU kernels."""

import ctypes
import dataclasses
import itertools
import math
import mmap
import types

import pytest
import torch

import gemm_router as gr
from gemm_router import kit
from gemm_router.check.verify import verify
from gemm_router_cpu import binding, library
from gemm_router_cpu.rules import NEEDS, CpuBackend
from oracle import FORMATS, activate, close, expected, operands

NATIVE = library.load()
ISAS = NATIVE.instruction_sets()
MANY_ROWS = 67  # past every limit for decoding in registers


def run(isa, x, w, splits=0, **options):
    problem = gr.explain(x, w, **options).problem
    out = torch.empty(problem.out_shape, dtype=problem.out_dtype)
    binding.bind(NATIVE, problem, binding.Config(isa, splits=splits))(
        out, x, w, gr.Extras(options.get("bias"))
    )
    return out


def schedule(m, n, k, threads, isa=ISAS[0]):
    x, w = (torch.empty(1).expand(rows, k) for rows in (m, n))
    return NATIVE.schedule(
        binding.make_plan(NATIVE, gr.explain(x, w).problem, binding.Config(isa)), threads
    )


def plan_fields():
    recorder = types.SimpleNamespace(plan=dict)
    return binding.make_plan(recorder, gr.explain(*operands()).problem, binding.Config("portable"))


def test_a_plan_takes_exactly_its_fields():
    fields = plan_fields()
    assert isinstance(NATIVE.plan(**fields), bytes)
    for name in fields:
        with pytest.raises(TypeError, match=f"lacks the field {name}$"):
            NATIVE.plan(**{key: value for key, value in fields.items() if key != name})
    with pytest.raises(TypeError, match="do not know"):
        NATIVE.plan(**fields, minimum=0)
    with pytest.raises(TypeError, match="by name"):
        NATIVE.plan(*fields.values())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": "nf4"}, ValueError, "do not know weight='nf4'"),
        ({"weight": "blockwise", "blockwise": "q6_k"}, ValueError, "with that group_size"),
        ({"x": "int8"}, ValueError, "do not know x='int8'"),
        ({"act_quant_code": "int4"}, ValueError, "do not know act_quant_code='int4'"),
        ({"activation": "mish"}, ValueError, "do not know activation='mish'"),
        ({"layout": "cpu-panels-2"}, ValueError, "do not know layout="),
        ({"weight": "e4m3", "act_order": True}, ValueError, "e4m3 with act-order"),
        ({"weight": "e2m1", "scale": "f16"}, ValueError, "e2m1 with float scales"),
        ({"weight": "int4", "group_size": 16}, ValueError, "int4 with that group_size"),
        ({"weight": "int8", "group_size": 256}, ValueError, "int8 with that group_size"),
        ({"weight": "e4m3", "scale_rows": 32}, ValueError, "e4m3 with those scale_rows"),
        ({"isa": "sve"}, ValueError, "cannot run the sve kernels"),
        ({"k": 0}, ValueError, "empty"),
        ({"k": 1.5}, TypeError, "integer"),
        ({"weight": 3}, TypeError, "argument type"),
    ],
)
def test_a_plan_refuses_what_the_kernels_lack(change, error, words):
    with pytest.raises(error, match=words):
        NATIVE.plan(**plan_fields() | change)


def test_thin_shapes_split_k_and_others_do_not():
    assert schedule(1, 32, 16384, 8)["splits"] == 8
    assert schedule(1, 4096, 4096, 8)["splits"] == schedule(1, 32, 16384, 1)["splits"] == 1
    assert schedule(1, 32, 32, 8)["threads"] == 1


@pytest.mark.parametrize("threads", [2, 3, 7, 24, 64, 96])
@pytest.mark.parametrize("m", [1, 4, 16, 100, 256, 1000, 8192])
@pytest.mark.parametrize(
    ("n", "k"), [(1536, 576), (576, 1536), (512, 2048), (4096, 4096), (14336, 4096), (50257, 768)]
)
def test_the_work_divides_well(threads, m, n, k):
    """The busiest thread has a quarter more than its share at most, or else one small task more."""
    share, small_task = m * n * k / threads, min(m, 8) * 32 * 512
    for plan in (schedule(m, n, k, threads, isa) for isa in ISAS):
        (rows, columns, _), per_wave = plan["task"], plan["tasks"]
        full_waves, rest = divmod(-(-m // rows) * -(-n // columns) * plan["splits"], per_wave)
        tasks_each = full_waves * -(-per_wave // threads) + -(-rest // threads)
        busiest = tasks_each * math.prod(plan["task"])
        assert plan["threads"] == threads
        assert busiest <= max(1.25 * share, share + small_task), plan


def test_scratch_does_not_grow_with_m_or_n():
    assert schedule(1 << 20, 1 << 17, 4096, 2)["scratch"] < 20 << 20


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("splits", [2, 3, 7])
@pytest.mark.parametrize("format", [None, "int4", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("m", [2, MANY_ROWS])
def test_split_k(isa, splits, format, m):
    x, w = operands(m, 50, 1300, torch.bfloat16)
    w = gr.quantize(w, format) if format else w
    close(run(isa, x, w, splits, activation=gr.SwiGLU()), expected(x, w, activation=gr.SwiGLU()))


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("m", "n", "splits"), [(1, 1024, 1), (2, 1056, 1), (1, 1296, 3)])
@pytest.mark.parametrize("activation", [None, gr.SwiGLU()], ids=str)
def test_a_row_or_two_in_the_multi_panel_gemv(isa, dtype, m, n, splits, activation):
    x, w = operands(m, n, 2100, dtype)
    got = run(isa, x, gr.pack(w), splits, activation=activation)
    close(got, expected(x, w, activation=activation))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("n", "k", "splits"), [(64, 1, 1), (86, 45, 1), (150, 301, 2)])
def test_a_transposed_weight_is_read_in_place_or_packed(isa, dtype, n, k, splits):
    x, w = operands(20, n, k, dtype)
    w = fenced(w.T.contiguous()).T
    for m, glu in itertools.product([1, 2, 3, 7, 16, 20], [None, gr.SwiGLU()]):
        close(run(isa, x[:m], w, splits, activation=glu), expected(x[:m], w, activation=glu))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("n", "k", "splits"), [(576, 45, 0), (2048, 531, 0), (4160, 70, 2)])
def test_a_wide_transposed_weight_is_read_in_long_runs(isa, dtype, n, k, splits):
    x, w = operands(4, n + 2, k, dtype)
    w, bias = w.T.contiguous(), torch.randn(n + 2).to(dtype)
    glus = [gr.SwiGLU(layout=layout) for layout in ("halves", "interleaved", "blocks32")]
    for m, glu in itertools.product([1, 3, 4], [None, *glus]):
        columns = n if glu in (None, glus[2]) else n + 2  # the widest n-block, or a ragged one
        weight, its = fenced(w[:, :columns].contiguous()).T, bias[:columns]
        got = run(isa, x[:m], weight, splits, bias=its, activation=glu)
        close(got, expected(x[:m], weight, its, activation=glu))


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(("n", "k"), [(62, 16), (94, 79), (318, 615)])
def test_every_way_to_cut_rows_into_tiles(format, n, k):
    x, plain = operands(300, n, k, torch.bfloat16)
    plain = gr.quantize(plain, format) if format else plain
    want = expected(x, plain, activation=gr.SwiGLU())
    for w in (plain, gr.pack(plain)):
        for m in (*range(1, 35), 48, 49, 64, 65, 128, 129, 257, 300):
            close(run(ISAS[0], x[-m:], w, activation=gr.SwiGLU()), want[-m:])


@pytest.mark.parametrize("isa", ISAS[:2])
@pytest.mark.parametrize("group", [32, 64, 128, 328])
@pytest.mark.parametrize("m", [9, 16, 33, 150])
def test_int8_activations_give_the_portable_kernels_sums(isa, group, m):
    x, w = operands(m, 78, 328, torch.bfloat16)
    w = gr.quantize(w, "int4", group_size=group if group < 328 else -1, symmetric=False)
    got, want = (
        run(name, x, w, act_quant="int8", out_dtype=torch.float32) for name in (isa, "portable")
    )
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_few_tokens_in_groups_of_32(isa, dtype, symmetric):
    """The ups start inside a panel, and the last panel is not full."""
    x, w = operands(5, 158, 576, dtype)
    plain = gr.quantize(w, "int4", group_size=32, symmetric=symmetric)
    options = {"activation": gr.SwiGLU(), "act_quant": "int8", "out_dtype": torch.float32}
    want, packed = run("portable", x, plain, **options), gr.pack(plain, backend="cpu")
    assert packed.layout != plain.layout
    for m, splits in itertools.product([1, 2, 3, 4], [1, 3]):
        got = run(isa, x[:m], packed, splits, **options)
        torch.testing.assert_close(got, want[:m], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("group", [32, 128, 1037])
@pytest.mark.parametrize("m", [1, 7, 17, MANY_ROWS])
def test_int8_by_int8_is_exact_at_the_ends_of_both_ranges(isa, group, m):
    """Pairs of such products overflow 16 bits. The sums stay within float32's integers."""
    x, codes = torch.randint(-127, 128, (m, 1037)), torch.randint(-128, 128, (47, 1037))
    x[0, :1000], x[:, -1], codes[0], codes[1] = -127, 127, -128, 127
    x[1:2, :1000] = 127
    w = gr.QTensor.from_parts("int8", codes.to(torch.int8), torch.ones(47, -(-1037 // group)))
    for weight, splits in ((w, 1), (gr.pack(w, backend="cpu"), 3)):
        got = run(isa, x.float(), weight, splits, act_quant="int8")
        assert torch.equal(got.long(), x @ codes.T)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("m", "k", "group"),
    [(1, 70_001, 70_001), (7, 2085, 32), (MANY_ROWS, 1037, 128), (11, 600, 600)],
)
def test_int8_by_int8_is_exact_where_a_few_pairs_would_saturate(isa, m, k, group):
    """Two codes that add up to 128 still fit in 16 bits with any weight, and 129 do not."""
    x, codes = torch.randint(-9, 10, (m, k)), torch.randint(-128, 128, (47, k))
    codes[0], codes[1] = -128, 127
    pairs = torch.tensor([[127, 127], [64, 64], [65, 64], [2, 127], [127, 1], [127, -127]])
    for row in x[:, : k // 2 * 2].unflatten(1, (-1, 2)):
        row[torch.randperm(k // 2)[:12]] = torch.cat([pairs, -pairs])
    x[:, -3:] = 127
    scales = 2 ** torch.randint(0, 2, (47, -(-k // group)))
    w = gr.QTensor.from_parts("int8", codes.to(torch.int8), scales.float())
    sizes = 2 ** torch.randint(0, 3, (m, 1))
    want = sizes * x @ (codes * scales.repeat_interleave(group, 1)[:, :k]).T
    for weight, splits in ((w, 1), (gr.pack(w, backend="cpu"), 3)):
        got = run(isa, (sizes * x).float(), weight, splits, act_quant="int8")
        assert torch.equal(got.long(), want)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("m", [2, MANY_ROWS])
def test_int8_by_int8_overflows_only_where_the_result_does(isa, m):
    x, w = operands(m, 32, 512)
    w = gr.quantize(w, "int8")
    got, want = (run(isa, x * size, w, act_quant="int8") for size in (2.0**120, 1))
    torch.testing.assert_close(got / 2.0**120, want)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_int8_activations_whose_scale_is_not_a_normal_number(isa, format):
    x, w = operands(12, 32, 64)
    x[0], x[1], x[2], x[3, 5], x[4, 40] = 0, x[1] * 1e-42, x[2] * 1e-37, torch.inf, torch.nan
    w = gr.pack(gr.quantize(w * 1e20, format, group_size=32), backend="cpu")
    rounded = kit.quantize_activations(gr.explain(x, w, act_quant="int8").problem, x, w, None)
    want = rounded.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    for rows in (slice(None), *(slice(r, r + 1) for r in range(5))):
        got = run(isa, x[rows], w, act_quant="int8").double()
        size = want[rows].abs().amax(1, keepdim=True).clamp(min=1e-300)
        torch.testing.assert_close(got / size, want[rows] / size, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "int4", "nvfp4"])
@pytest.mark.parametrize("m", [120, 280])
@pytest.mark.parametrize("activation", [None, gr.SwiGLU()], ids=str)
def test_an_m_block_that_exceeds_l2_in_the_widest_n_blocks(threads, format, m, activation):
    threads(1)
    x, plain = operands(m, 1010, 3300, torch.bfloat16)
    plain = gr.quantize(plain, format) if format else plain
    want = expected(x, plain, activation=activation)
    for w in (plain, gr.pack(plain)):
        close(run(ISAS[0], x, w, activation=activation), want)


@pytest.mark.parametrize("count", [1, 3, 16, 64])
@pytest.mark.parametrize("shape", [(1, 40, 9000), (70, 330, 520), (700, 34, 8200)])
def test_any_thread_count(threads, count, shape):
    x, w = operands(*shape, torch.bfloat16)
    q = gr.pack(gr.quantize(w, "int4"))
    problems = [gr.explain(x, weight, activation=gr.SwiGLU()).problem for weight in (w, q)]
    kernels = [binding.bind(NATIVE, problem, binding.Config(ISAS[0])) for problem in problems]

    for problem, kernel in zip(problems, kernels, strict=True):

        def on_threads(*operands, kernel=kernel):
            threads(count), kernel(*operands), threads(2)

        verify(on_threads, problem)


def test_one_openmp_runtime_serves_torch_and_the_kernels():
    with open("/proc/self/maps") as maps:
        # Other wheels bundle a copy under a name of their own, which the kernels cannot link to.
        assert len({line.split()[-1] for line in maps if "/libgomp.so" in line}) == 1


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "activation",
    ["relu", "relu2", "gelu", "gelu_tanh", "silu", gr.SituGLU(1e6, 1e-3, layout="interleaved")],
    ids=str,
)
def test_activations_over_the_whole_range(isa, activation):
    sizes = torch.cat([torch.logspace(-15, 15, 600), torch.linspace(0, 30, 3000)])
    w = torch.cat([sizes, -sizes])[:, None]
    got, want = (
        run(isa, torch.ones(1, 1), w, activation=activation),
        activate(w.T.double(), activation),
    )
    torch.testing.assert_close(got.double(), want, rtol=3e-6, atol=1e-9)


@pytest.mark.parametrize("isa", ISAS)
def test_relu2_is_exact_and_keeps_nan(isa):
    w = torch.tensor([-torch.inf, -3, 0, 1.5, 3e19, torch.inf, torch.nan])[:, None]
    want = torch.tensor([[0, 0, 0, 2.25, torch.inf, torch.inf, torch.nan]])
    got = run(isa, torch.ones(1, 1), w, activation="relu2")
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert "activation:relu2" in CpuBackend.features


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("m", [1, 7])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(isa, dtype, m):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    normal = every.masked_fill(every.abs() < 1e-37, 0)  # a bf16 dot flushes subnormals
    read = run(isa, torch.ones(m, 1, dtype=dtype), normal, out_dtype=torch.float32)
    torch.testing.assert_close(read[-1], normal[:, 0].float(), rtol=0, atol=0, equal_nan=True)
    ties = (every[:-1].float() / 2 + every[1:].float() / 2).nan_to_num(7e4)
    written = run(isa, torch.ones(m, 1), ties, out_dtype=dtype)
    torch.testing.assert_close(written[-1], ties[:, 0].to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("m", [1, MANY_ROWS])
@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_8_bit_code_and_scale(isa, m, flush, dtype):
    every, one = (
        torch.arange(256, dtype=torch.uint8)[:, None],
        torch.full((256, 1), 2, dtype=torch.uint8),
    )
    weights = [
        gr.QTensor.from_parts("fp8", every, torch.ones(256, 1)),
        gr.QTensor.from_parts("int8", every.view(torch.int8), torch.ones(256, 1)),
        gr.QTensor.from_parts("nvfp4", one, every),
        gr.QTensor.from_parts("mxfp4", one, every.clamp(min=1)),
        gr.QTensor.from_parts("mxfp4", every, one + 125),
        gr.QTensor.from_parts("int4", every, torch.ones(256, 1)),
        *(gr.QTensor.from_parts("int4", every, one.float(), zeros=one * 0 + z) for z in (0, 7, 15)),
    ]
    for q in weights:
        x = torch.tensor([1.0, 16.0], dtype=dtype)[: q.shape[1]].repeat(m, 1)
        torch.set_flush_denormal(flush)
        try:
            got = run(isa, x, q, out_dtype=torch.float32)
        finally:
            torch.set_flush_denormal(False)
        torch.testing.assert_close(got.double(), expected(x, q), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("m", [1, MANY_ROWS])
def test_every_nvfp4_code_under_every_scale_is_exact(isa, m):
    codes, scales = torch.cartesian_prod(torch.arange(16), torch.arange(127)).byte().split(1, 1)
    q = gr.QTensor.from_parts(
        "nvfp4", codes * 17, scales.contiguous(), global_scale=torch.tensor(1 + 2.0**-10)
    )
    x = torch.tensor([1.0, 16.0]).bfloat16().repeat(m, 1)
    assert torch.equal(run(isa, x, q, out_dtype=torch.float32).double(), expected(x, q))


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [2, MANY_ROWS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-38, 1e-36, 1e-20, 1e20, 1e29, 1e36])
def test_activations_at_the_ends_of_float32(isa, format, m, dtype, size):
    x, w = operands(m)
    x, q = (x * size).to(dtype), gr.pack(gr.quantize(w * (1e4 if size < 1e-37 else 1), format))
    close(run(isa, x, q), expected(x, q))


def fenced(t):
    """A copy that ends where unreadable memory begins."""
    size = -(-t.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    )
    return memory[size - t.nbytes : size].view(t.dtype).view(t.shape).copy_(t)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(
    "shape", [(1, 34, 45), (9, 174, 199), (MANY_ROWS, 174, 199), (130, 48, 200)]
)
@pytest.mark.parametrize("act_quant", [None, "int8"])
def test_nothing_is_read_or_written_past_an_operand(monkeypatch, isa, format, shape, act_quant):
    monkeypatch.setattr(NATIVE, "instruction_sets", lambda: [isa])
    x, w = operands(*shape, torch.bfloat16)
    plain = (
        gr.quantize(w, format, **({"symmetric": False} if format == "int4" else {}))
        if format
        else w
    )
    extras = {
        "bias": w[:, 0],
        "row_scale": torch.ones(len(x)),
        "residual": x[:, :1].repeat(1, len(w) // 2),
    }
    options = {"activation": gr.SwiGLU(), "act_quant": act_quant, "backend": "cpu"}
    for weight in (plain, gr.pack(plain)):
        want = gr.route(x, weight, **extras, **options)
        assert gr.explain(x, weight, **extras, **options).tactic == isa
        moved = (
            fenced(weight)
            if weight is w
            else weight.with_parts({n: fenced(p) for n, p in weight.parts.items()})
        )
        got = gr.route(
            fenced(x),
            moved,
            **{n: fenced(t) for n, t in extras.items()},
            out=fenced(want * 0),
            **options,
        )
        assert torch.equal(got, want)


def outranks_torch(x, w, device, isa):
    class Other(CpuBackend):
        def native(self):
            return type("Native", (), {"instruction_sets": lambda: [isa, "portable"]})

    problem = gr.explain(x, w).problem
    problem = dataclasses.replace(problem, device=dataclasses.replace(problem.device, **device))
    return max(tactic.priority for tactic in Other().tactics(problem)) > 50


INTEL_AMX = {"vendor": "intel", "features": {"avx2", "avx512_bf16", "amx_bf16"}}


@pytest.mark.parametrize(
    ("device", "isa", "dtype", "m", "above_torch"),
    [
        ({"vendor": "amd", "features": {"avx2"}}, "avx2", torch.float32, 64, True),
        ({"vendor": "intel", "features": {"avx2"}}, "avx2", torch.bfloat16, 64, True),
        ({"vendor": "intel", "features": {"avx2"}}, "avx2", torch.float32, 64, False),
        ({"vendor": "intel", "features": {"avx2"}}, "avx512bw", torch.float32, 64, True),
        (INTEL_AMX, "avx512", torch.bfloat16, 1, False),
        (INTEL_AMX, "amx", torch.bfloat16, 300, True),
        (INTEL_AMX, "amx", torch.float32, 64, True),
        (INTEL_AMX, "amx", torch.float32, 65, False),
    ],
)
def test_dense_products_yield_where_torch_has_more(device, isa, dtype, m, above_torch):
    assert outranks_torch(*operands(m, dtype=dtype), device, isa) == above_torch


@pytest.mark.parametrize(
    ("vendor", "isa", "n", "most_rows"),
    [
        ("amd", "avx2", 128, 64),
        ("amd", "avx2", 64, 16),
        ("amd", "avx512bw", 128, 16),
        ("intel", "avx2", 128, 16),
    ],
)
def test_a_transposed_weight_goes_to_torch_past_so_many_rows(vendor, isa, n, most_rows):
    x, w = operands(most_rows + 1, n)
    w, device = w.T.contiguous().T, {"vendor": vendor, "features": {"avx2", *NEEDS[isa].split()}}
    assert outranks_torch(x[1:], w, device, isa) and not outranks_torch(x, w, device, isa)


@pytest.mark.parametrize(("device", "isa"), [("aarch64", "neonbf16"), ("neon", "neon")])
def test_neon_ranks_below_torchs_kernels_and_above_its_emulation(device, isa):
    x, w = operands(1, 64, 256, torch.bfloat16)
    formats = (None, "int4", "int8", "q4_k", "nvfp4")
    found = [gr.explain(x, gr.quantize(w, name) if name else w, device=device) for name in formats]
    assert [one.backend for one in found] == ["torch", "torch", "torch", "cpu", "cpu"]
    assert found[-1].tactic == isa
    assert not any(tactic.proven for tactic in CpuBackend().tactics(found[-1].problem))


@pytest.mark.parametrize("n", [9, 16, 100, 1000])
def test_explaining_a_packed_weight_agrees_with_packing_one(n):
    x, w = operands(1, n, 64, torch.bfloat16)
    supposed = gr.explain(x, w, device="cpu").problem.weight.layout
    assert supposed == gr.pack(w).layout


def whole_weight(format, values):
    """`values` from -1 to 1, held exactly."""
    n, k = values.shape
    codes = {"int4": values + 8, "int8": values}.get(format, (values != 0) * 2 + (values < 0) * 8)
    if format == "int8":
        return gr.QTensor.from_parts(format, codes.to(torch.int8), torch.ones(n, 1))
    scales = {
        "int4": torch.ones(n, k // 64),
        "mxfp4": torch.full((n, k // 32), 127, dtype=torch.uint8),
        "nvfp4": torch.full((n, k // 16), 0x38, dtype=torch.uint8),
    }
    nibbles = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return gr.QTensor.from_parts(format, nibbles, scales[format])


INTEGER_FORMATS = ["int4", "int8", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa in ("avx2", "avx512bw")])
@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("m", [1, 2, 5, MANY_ROWS])
@pytest.mark.parametrize("size", [2.0**-98, 1.0, 2.0**95])
def test_integer_arithmetic_rounds_no_value_of_x(isa, format, m, size):
    """There are few enough outliers for it to be chosen, and they are as far off as can be."""
    x = (1 + torch.rand(m, 1024)) * torch.randn(m, 1024).sign()
    x[:, 40::200] *= torch.tensor([2.0**-7, 2.0**-8, 2.0**-14, 2.0**-9, 2.0**-15])
    x[-1, 1000] *= 2.0**30
    x, w = (x * size).bfloat16(), whole_weight(format, torch.eye(1024))
    for weight in (w, gr.pack(w)):
        assert torch.equal(run(isa, x, weight), x)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("m", [2, MANY_ROWS])
def test_integer_sums_do_not_overflow(format, m):
    x = torch.full((m, 256), 255.0).bfloat16()
    w = gr.quantize(torch.tensor([[-3.0], [3.0]]).expand(2, 256), format)
    for isa in ISAS:
        close(run(isa, x, w), expected(x, w))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("m", [1, 5, MANY_ROWS])
@pytest.mark.parametrize("group", [32, 64, 128, 256])
def test_byte_sums_are_exact_on_both_sides_of_what_16_bits_hold(isa, m, group):
    """With nibbles of 15, one half of each k-step may add up to 2184 in either sign."""
    ones = torch.full((16, 128), 0xFF, dtype=torch.uint8)
    w = gr.QTensor.from_parts("int4", ones, torch.ones(16, 256 // group))
    for total, sign, half in itertools.product([2184, 2185, 8128], [1, -1], [0, 1]):
        x = torch.zeros(m, 2, 16, 2, 4)
        x[:, :, :, 1 - half, 0] = -127 * sign  # so that every group's scale is 1
        x[-1, 1, :, half] = sign * (total // 64 + (torch.arange(64) < total % 64)).view(16, 4)
        x = x.view(m, 256)
        assert torch.equal(run(isa, x, w, act_quant="int8"), 7 * x.sum(1, True).expand(m, 16))


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_outliers_past_65536_columns_and_those_that_are_not_finite(format):
    k = 66560
    x, w = torch.ones(3, k), torch.randint(-1, 2, (16, k)).float()
    x[0, -3], x[1, -5], x[2, 7] = 2.0**20, torch.inf, torch.nan
    for isa in ISAS:
        got = run(isa, x.bfloat16(), whole_weight(format, w), out_dtype=torch.float32)
        torch.testing.assert_close(
            got, (x.double() @ w.T.double()).float(), equal_nan=True, rtol=0, atol=8
        )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("m", "k"), [(1, 32), (5, 96), (24, 520)])
def test_int4_keeps_the_documented_tolerance_where_x_has_one_sign(isa, symmetric, m, k):
    values = torch.randn(256, k) * (torch.arange(256) % 8 > 0)[:, None]  # some rows are all zero
    q, x = gr.quantize(values, "int4", symmetric=symmetric), torch.randn(m, k).abs() + 9
    w, s = q.dequantize(torch.float64), (16 + 8 * k**0.5) * 2**-24
    want = x.double() @ w.T
    bound = s * (x.double() ** 2 @ (w**2).T).sqrt() + (s + 2**-24) * want.abs()
    for weight in (q, gr.pack(q, backend="cpu")):
        assert ((run(isa, x, weight) - want).abs() <= bound).all()
