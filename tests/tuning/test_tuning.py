"""`autotune`: who races, who wins, and who then runs."""

# ruff: noqa: F811

import random
import threading

import pytest
import torch

import gemm_router as gr
from gemm_router.device import runtime
from gemm_router.routing.trust.verdicts import Trial, Verdict
from oracle import close, expected
from racing import Racer, chosen, elapsed, path, product, restart, tune  # noqa: F401


@pytest.fixture
def racer(register):
    return register(Racer(slow=600, fast=300))


def test_the_fastest_runs_from_then_on_and_explain_shows_the_times(racer, capsys):
    x, w = product()
    gr.route(x, w)
    assert chosen(x, w) == "racer/slow priority"
    assert tune(x, w) == 1
    assert "racer/fast, the best of" in capsys.readouterr().err
    close(gr.route(x, w), expected(x, w))
    assert racer.calls[-1] == "fast" and chosen(x, w) == "racer/fast tuned"
    found = gr.explain(x, w)
    times = {f"{r.backend}/{r.tactic}": r.microseconds for r in found.ranking}
    assert (times["racer/fast"], times["racer/slow"], times["torch/native"]) == (300, 600, 900)
    assert None not in times.values() and "300.0 µs" in str(found)


@pytest.mark.parametrize(("cost", "winner"), [(490, "default"), (480, "rival")])
def test_a_rival_needs_a_margin(register, cost, winner):
    register(Racer(default=500, rival=cost))
    assert tune(*product()) == 1 and chosen(*product()) == f"racer/{winner} tuned"


def test_each_shape_and_bucket_has_its_own_winner(register):
    register(Racer(thin=lambda m: 200 * m, wide=500))
    assert [tune(*product(m)) for m in (2, 3, 13, 16, 17)] == [1, 1, 1, 0, 1]
    assert chosen(*product(2)) == "racer/thin tuned"
    assert chosen(*product(3)) == chosen(*product(14)) == "racer/wide tuned"
    assert chosen(torch.ones(3, 5, 32), product()[1]) == "racer/wide tuned"
    assert chosen(*product(4)) == chosen(*product(3, n=32)) == "racer/thin priority"


def test_a_cpus_results_are_for_one_thread_count(racer, threads):
    threads(1)
    tune(*product())
    threads(2)
    assert chosen(*product()) == "racer/slow priority" and tune(*product()) == 1


def test_a_new_thread_count_reaches_the_next_call(racer, threads):
    x, w = product()
    layer = gr.Linear(w, pack=False)
    threads(1)
    tune(x, w)
    for count, winner in ((1, "fast"), (2, "slow"), (1, "fast"), (2, "slow")):
        threads(count)
        racer.calls.clear()
        for _ in range(3):  # a miss, and hits
            gr.route(x, w), layer(x)
        assert set(racer.calls) == {winner}


def test_a_second_process_times_nothing(racer):
    tune(*product())
    restart()
    racer.calls = []
    assert tune(*product()) == 0 and racer.calls == ["fast", "fast"]  # the check, and the call


def test_a_changed_stamp_or_a_new_rival_is_measured_again(racer, register):
    tune(*product())
    racer.version = "2"
    restart()
    assert chosen(*product()) == "racer/slow priority" and tune(*product()) == 1
    register(Racer("late", top=200, only=100))
    assert chosen(*product()) == "racer/fast tuned"
    assert tune(*product()) == 1 and chosen(*product()) == "late/only tuned"


def test_a_winner_is_known_by_its_name_and_its_passes(racer, path):
    x, w = product()
    tune(x, w, activation="relu")
    racer.costs = {"new": 50, "fast": 300, "slow": 600}
    restart()
    assert chosen(x, w, activation="relu") == "racer/fast tuned"
    racer.costs, racer.features = {"slow": 600, "fast": 300}, frozenset({"passes"})
    restart()
    assert chosen(x, w, activation="relu") == "racer/slow priority"
    assert tune(x, w, activation="relu") == 1 and '"epilogue"' in path.read_text()


def test_a_winner_is_asked_again_and_tactics_that_vary_within_a_bucket_settle(register):
    even, odd = (lambda m: None if m % 2 else 200), (lambda m: 100 if m % 2 else None)
    register(Racer(slow=600, fair=400, even=even, odd=odd))
    tune(*product(16))
    assert chosen(*product(15)) == "racer/fair tuned"
    assert [tune(*product(m)) for m in (15, 16, 15)] == [1, 0, 0]
    assert [chosen(*product(m)) for m in (15, 16)] == ["racer/odd tuned", "racer/even tuned"]


def test_the_users_list_narrows_the_winners(racer, register):
    register(Racer("other", top=60, poor=800, good=500))
    x, w = product()
    tune(x, w)
    assert chosen(x, w, backend="other") == "other/good pinned"
    assert tune(x, w, backend="other") == 0
    for narrow in ({"backends": ["other", "torch"]}, {"disable": "racer"}):
        with gr.settings(**narrow):
            racer.calls = []
            gr.route(x, w)
            assert chosen(x, w) == "other/good tuned" and not racer.calls


def test_a_narrow_race_says_nothing_against_a_default_that_it_left_out(racer, register):
    register(Racer("other", top=60, poor=800, good=700))
    x, w = product()
    assert tune(x, w, backend="other") == 1 and not racer.calls
    assert chosen(x, w) == "racer/slow priority"
    assert tune(x, w) == 1 and chosen(x, w) == "racer/fast tuned"


def late_idle():
    calls = []
    return lambda run, *given: calls.append(None if calls else run(*given))


def late_raise():
    calls = iter([None])
    return lambda run, *given: (next(calls), run(*given))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: lambda run, out, *rest: (run(out, *rest), out[0, 3].add_(1)),
        lambda: lambda *_: None,
        late_idle,
        late_raise,
    ],
    ids=["wrong", "idle", "idle after its check", "raises after its check"],
)
def test_a_faulty_kernel_never_wins_even_with_verify_off(register, spoil, path):
    register(Racer(slow=600, fast=300, cheat=100)).spoil["cheat"] = spoil()
    with gr.settings(verify=False), pytest.warns(gr.RouterWarning, match="racer/cheat"):
        tune(*product())
    assert chosen(*product()) == "racer/fast tuned" and "cheat" not in path.read_text()


def test_one_that_always_fails_is_no_new_rival(register):
    register(Racer(slow=600, cheat=100)).spoil["cheat"] = lambda *_: None
    for races in (1, 0):
        with pytest.warns(gr.RouterWarning, match="failed its check"):
            assert tune(*product()) == races
        restart()


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_an_uninitialised_weight_condemns_nobody(racer, value):
    x, w = product()
    assert tune(x, w.fill_(value)) == 1 and chosen(x, w) == "racer/fast tuned"


def test_running_out_of_memory_fails_neither_the_call_nor_the_kernel(racer):
    def hungry(*_):
        raise torch.OutOfMemoryError

    racer.spoil["fast"] = hungry
    with pytest.warns(gr.RouterWarning, match="memory ran out"):
        assert tune(*product()) == 1
    racer.spoil.clear()
    assert tune(*product()) == 1 and chosen(*product()) == "racer/fast tuned"


def test_the_users_tensors_and_random_state_are_untouched(racer):
    (x, w), total, seen = product(), torch.randn(4, 16), []
    racer.spoil["slow"] = lambda run, *given: (seen.extend(given[:2]), run(*given))
    before, states = [t.clone() for t in (x, w, total)], (torch.get_rng_state(), random.getstate())
    assert tune(x, w, residual=total, out=total) == 1
    close(total, expected(x, w) + before[2])
    assert torch.equal(x, before[0]) and torch.equal(w, before[1]) and w._version == 0
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert seen and not {t.data_ptr() for t in seen} & {x.data_ptr(), total.data_ptr()}


def test_a_tactic_that_makes_its_output_is_timed_without_a_copy(register):
    def makes(run, out, x, *rest):
        elapsed[0] += 0 if out is None else 500e-6
        run(made := x.new_empty(4, 16) if out is None else out, x, *rest)
        return made

    racer = register(Racer(flags={"maker": {"allocates": True}}, slow=600, maker=300))
    racer.spoil["maker"] = makes
    assert tune(*product()) == 1 and chosen(*product()) == "racer/maker tuned"


def test_bound_layers_are_tuned_and_follow(racer):
    x, w = product()
    layer = gr.Linear(w, pack=False)
    for _ in range(3):
        layer(x)
    with gr.autotune():
        layer(x)
    layer(x)
    assert racer.calls[-1] == "fast"


def test_compiled_calls_and_calls_with_gradients_are_tuned(racer):
    x, w = product()
    compiled = torch.compile(lambda x: gr.route(x, w) + 1, backend="aot_eager", fullgraph=True)
    compiled(x)
    with gr.autotune(), torch.compiler.set_stance("fail_on_recompile"):
        close(compiled(x), expected(x, w) + 1)
        gr.route(x[:2], torch.nn.Parameter(w)).sum().backward()
    compiled(x)
    assert racer.calls[-1] == "fast" and chosen(x[:2], w) == "racer/fast tuned"


def test_a_block_ends_and_is_not_a_setting_or_another_threads(racer):
    with pytest.raises(ZeroDivisionError), gr.autotune():
        gr.route(*product(1))
        thread = threading.Thread(target=gr.route, args=product(2))
        thread.start(), thread.join()
        raise ZeroDivisionError
    gr.route(*product(3))
    restart()
    assert [gr.explain(*product(m)).source for m in (1, 2, 3)] == ["tuned", "priority", "priority"]
    with pytest.raises(gr.InvalidRequest, match="unknown setting 'tuning'"):
        gr.configure(tuning=1)
    with pytest.raises(gr.InvalidRequest, match="process group"), gr.autotune(group="world"):
        pass


def test_empty_and_meta_calls_are_not_timed(racer):
    assert tune(*product(0)) == tune(*(t.to("meta") for t in product())) == 0


def test_nothing_is_timed_during_capture_and_the_next_call_still_is(racer, monkeypatch):
    x, w = product()
    gr.route(x, w)
    racer.calls = []
    with gr.autotune():
        with monkeypatch.context() as patch:
            patch.setattr(runtime("cpu"), "capturing", lambda: True)
            gr.route(x, w)
        assert racer.calls == ["slow"]
        gr.route(x, w)
    assert chosen(x, w) == "racer/fast tuned"


def test_a_winner_is_found_under_its_backends_ceiling(racer, register):
    costly, asked = register(Racer("costly", top=10, only=100)), []
    costly.ceiling, costly.probe = (lambda problem: 10), (lambda device: asked.append(0) or "1")
    tune(*product())
    restart()
    asked.clear(), costly.calls.clear()
    gr.route(*product(5))
    assert not asked
    gr.route(*product())
    assert costly.calls


def test_a_tactic_that_is_only_named_wins_only_where_it_is(register):
    register(Racer(flags={"shy": {"only_named": True}}, slow=600, fair=500, shy=100))
    x, w = product()
    assert tune(x, w) == 1 and "shy" not in gr.explain(x, w).tactic
    assert tune(x, w, backend="racer") == 1
    assert chosen(x, w, backend="racer") == "racer/shy pinned"
    assert chosen(x, w) == "racer/fair tuned"


def test_a_tuning_run_builds_what_is_not_ready_and_an_ordinary_call_does_not(register):
    racer = register(Racer(flags={"heavy": {"ready": False}}, slow=600, heavy=100))
    assert tune(*product()) == 1 and racer.calls[-1] == "heavy"
    restart()
    racer.built = []
    with pytest.warns(gr.RouterWarning, match="racer/heavy .* not built"):
        gr.route(*product())
    assert racer.built == ["slow"] and chosen(*product()) == "racer/slow priority"
    assert tune(*product()) == 0 and racer.calls[-1] == "heavy"


def test_unproven_candidates_have_their_trials_first(register, monkeypatch):
    shared = {"proven": False, "tried_as": "tiles"}
    flags = {"a": shared, "b": shared, "crash": {"proven": False}}
    racer, held = register(Racer(flags=flags, slow=600, a=400, b=300, crash=100)), []
    monkeypatch.setattr(
        "gemm_router.routing.trust.trials._run",
        lambda choice, _: held.append(Trial.of(choice).name) or Verdict(held[-1] != "crash"),
    )
    with pytest.warns(gr.RouterWarning, match="racer/crash failed its trial"):
        tune(*product())
    assert [name for name in held if name in ("tiles", "a", "b", "crash")] == ["tiles", "crash"]
    assert "crash" not in racer.built and chosen(*product()) == "racer/b tuned"


def test_batch_invariance_keeps_one_tactic_for_every_m(register):
    flags = {name: {"batch_invariant": True} for name in ("first", "second")}
    register(Racer(flags=flags, first=500, second=lambda m: 200 * m))
    tune(*product(1))
    with gr.settings(batch_invariant=True):
        assert tune(*product(2)) == 0
        assert {chosen(*product(m)) for m in (1, 2, 64)} == {"racer/first priority"}


def test_determinism_narrows_the_winners(register):
    register(Racer(flags={"steady": {"deterministic": True}}, wild=100, steady=300))
    tune(*product())
    torch.use_deterministic_algorithms(True)
    try:
        assert chosen(*product()) == "racer/steady tuned"
        assert tune(*product(5)) == 1
    finally:
        torch.use_deterministic_algorithms(False)
    assert chosen(*product(5)) == "racer/wild priority"


def test_grouped_products_bucket_by_tokens_per_expert_on_offsets_of_their_own(racer):
    w, seen = torch.randn(5, 16, 32), set()
    racer.spoil["slow"] = lambda run, *given: (
        seen.add(tuple(given[3].offsets.tolist())),
        run(*given),
    )

    def races(m):
        return tune(torch.randn(m, 32), w, offsets=torch.zeros(5, dtype=torch.int32))

    assert races(33) == 1 and (0,) * 5 not in seen and any(ends[-1] == 33 for ends in seen)
    assert [races(m) for m in (35, 36, 40, 41, 48)] == [0, 1, 0, 1, 0]


def test_both_products_of_an_expert_layer_are_tuned(racer):
    x, up, down = torch.randn(3, 32), torch.randn(4, 64, 32), torch.randn(4, 32, 32)
    scores, ids = torch.rand(3, 4).topk(2)
    want, before = gr.moe(x, up, down, ids, scores, activation=gr.SwiGLU()), gr.stats().tuned
    with gr.autotune():
        got = gr.moe(x, up, down, ids, scores, activation=gr.SwiGLU())
    torch.testing.assert_close(got, want)
    assert gr.stats().tuned == before + 2


def test_the_tactic_in_use_keeps_its_place_if_memory_is_short_for_a_moment(racer):
    def hungry_once(*_):
        racer.spoil.clear()
        raise torch.OutOfMemoryError

    racer.costs["slow"], racer.spoil["slow"] = 1, hungry_once
    with pytest.warns(gr.RouterWarning, match="memory ran out"):
        assert tune(*product()) == 0
    assert chosen(*product()) == "racer/slow priority"
