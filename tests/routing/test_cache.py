"""Rule 2: the memo is bounded, and holds no tensor."""

import gc
import time
import weakref

import pytest
import torch

import gemm_router as gr
from doubles import Plain
from gemm_router.routing.dispatch import cache
from oracle import close, expected, operands


def test_it_is_bounded_and_a_hot_plan_survives(monkeypatch, register):
    for memo in (cache.plans, cache.fast_path.guards):
        monkeypatch.setattr(memo, "limit", 32)
    mine, w, hot = register(Plain()), torch.ones(4, 4), torch.ones(1, 4)
    for m in range(2, 300):
        gr.route(torch.ones(m, 4), w)
        gr.route(hot, w)
        assert gr.stats().memo_size <= 32 and len(cache.fast_path.guards) <= 32
    assert [problem.m for problem in mine.built].count(1) == 1


def test_it_holds_no_tensor(backend):
    (x, w), bias, out = operands(), torch.randn(64), torch.empty(5, 64)
    q = gr.quantize(w, "int4")
    for weight in (w, q, w, q):
        gr.route(x, weight, bias, out=out, backend=backend)
    references = [weakref.ref(t) for t in (x, w, bias, out, *q.parts.values())]
    del x, w, bias, out, q, weight
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_other_tensors_of_the_same_kind_hit():
    kept = [operands() for _ in range(20)]
    gr.route(*kept[0])
    before = gr.stats()
    for x, w in kept:
        close(gr.route(x, w), expected(x, w))
    assert gr.stats() == before


def test_a_hit_asks_the_backend_nothing(register):
    mine, (x, w) = register(Plain()), operands()
    gr.route(x, w)
    mine.tactics = mine.build = mine.probe = None
    close(gr.route(x, w), expected(x, w))


def test_a_new_m_in_a_checked_family_is_not_checked_again(register):
    mine = register(Plain())
    for m in (33, 40, 48):
        gr.route(*operands(m))
    assert len(mine.calls) == 1 + 3


def attend(length, backend=None, **extras):
    """Both products of one token, over the start of a longer cache."""
    keys, values = (torch.randn(2, 70, 16)[:, :length] for _ in range(2))
    for x, w in ((torch.randn(2, 3, 16), keys), (torch.rand(2, 3, length), values.mT)):
        given = {name: make(w.shape[1]) for name, make in extras.items()}
        close(gr.route(x, w, backend=backend, **given), expected(x, w, **given))


@pytest.mark.parametrize(
    "extras",
    [{}, {"bias": lambda n: torch.randn(2, n), "residual": lambda n: torch.randn(2, 3, n)}],
    ids=["bare", "with extras"],
)
def test_a_growing_batched_product_keeps_its_plan_up_to_a_power_of_two(extras):
    attend(33, "cpu", **extras)
    before = gr.stats()
    for length in [*range(34, 65), 40, 40, 33]:
        attend(length, "cpu", **extras)
    assert gr.stats() == before
    attend(65, "cpu", **extras)
    assert gr.stats().plans == before.plans + 2


@pytest.mark.parametrize(
    ("features", "dynamic", "builds"),
    [(["strided"], True, 2), (["strided"], False, 6), ([], True, 6)],
)
def test_only_a_dynamic_tactic_meets_other_sizes(register, features, dynamic, builds):
    mine = register(Plain(features=["batched", *features], dynamic=dynamic))
    for length in (40, 41, 42):
        attend(length)
    assert len(mine.built) == builds


def test_a_resized_call_is_still_validated():
    gr.route(torch.ones(2, 1, 40), torch.ones(2, 8, 40))
    with pytest.raises(gr.InvalidRequest, match="x has shape"):
        gr.route(torch.ones(2, 1, 41), torch.ones(2, 8, 42))


def test_a_size_that_was_tuned_keeps_its_winner(register):
    slow = Plain(features=["batched", "strided"], dynamic=True, spoil=lambda *_: time.sleep(1e-3))
    mine, x, w = register(slow), torch.ones(2, 1, 8), torch.ones(2, 42, 8)
    with gr.autotune():
        gr.route(x, w)
    gr.route(x, w[:, :41])
    assert mine.built[-1].n == 41
    mine.calls.clear()
    gr.route(x, w)
    assert not mine.calls
