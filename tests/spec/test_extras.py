"""`gr.Extras` unpacks into six, and a later field is carried by name."""

import inspect
import pickle

import pytest
import torch

import gemm_router as gr
from gemm_router.ops.route import check_types
from gemm_router.routing.call.overlap import check_out
from gemm_router.routing.dispatch import fast_path
from gemm_router.routing.key import Call, Options, make_key

SIX = ("bias", "alpha", "offsets", "row_scale", "residual", "saved")


@pytest.fixture
def gate(monkeypatch):
    """A seventh field, added as a later release would add it."""
    monkeypatch.setattr(gr.Extras, "_later_fields", ("gate",))
    monkeypatch.setattr(gr.Extras, "gate", None, raising=False)
    return torch.ones(2, 4)


def test_it_is_the_tuple_that_was_released():
    extras = gr.Extras(1, 2, 3, 4, saved=6)._replace(residual=5)
    assert extras == (1, 2, 3, 4, 5, 6) == gr.Extras._make(extras) and extras._fields == SIX
    assert type(extras) is gr.Extras and extras._asdict() == dict(zip(SIX, extras, strict=True))
    assert repr(gr.Extras()).startswith("Extras(bias=None, alpha=1.0,")
    with pytest.raises(ValueError, match="gate"):
        extras._replace(gate=7)


def test_a_later_field_is_read_by_name_and_survives_changes(gate):
    extras = gr.Extras(alpha=2.0)._replace(gate=gate)._replace(bias=gate[0])
    bias, alpha, *rest = extras
    assert (bias.shape, alpha, rest) == ((4,), 2.0, [None] * 4)
    assert extras.gate is extras._asdict()["gate"] is gate and gr.Extras().gate is None
    assert torch.equal(pickle.loads(pickle.dumps(extras)).gate, gate)


def test_a_later_field_reaches_the_key_the_guards_and_the_checks(gate):
    x, w, plain = torch.ones(2, 8), torch.ones(4, 8), gr.Extras()
    gated = plain._replace(gate=gate)
    keys = [make_key(x, w, extras, Options(), None) for extras in (plain, gated)]
    assert keys[0] != keys[1]
    with pytest.raises(TypeError):  # until `Call` has the field too
        Call.of(keys[1])
    outline = fast_path._bind()[-1]
    (one, _), (other, tensors) = (outline(x, w, extras, Options()) for extras in (plain, gated))
    assert one != other and tensors[-1] is gate
    with pytest.raises(gr.InvalidRequest, match="out overlaps gate"):
        check_out(gate, x, w, gated)
    with pytest.raises(gr.InvalidRequest, match="gate must be a tensor"):
        check_types(x, w, plain._replace(gate="x"), None)


def test_every_field_is_an_argument_of_route_of_the_key_and_of_the_op():
    names = list(gr.Extras()._asdict())
    assert set(names) <= inspect.signature(gr.route).parameters.keys()
    assert list(Call._fields[2 : 2 + len(names)]) == names
    schema = torch.ops.gemm_router.route.default._schema
    assert set(names) <= {argument.name for argument in schema.arguments}
