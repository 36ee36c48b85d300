"""`from_checkpoint` on layers that bitsandbytes itself quantizes."""

import json

import pytest
import torch
from bitsandbytes import functional

import gemm_router as gr

STATE = "weight.quant_state.bitsandbytes__nf4"


@torch.compiler.set_stance("force_eager")  # it would compile its code for odd sizes
def four_bit(n, k, quant_type="nf4", **options):
    """A layer's entries, and what bitsandbytes reads from them."""
    codes, state = functional.quantize_4bit(torch.randn(n, k), quant_type=quant_type, **options)
    entries = {f"weight.{name}": t for name, t in state.as_dict(packed=True).items()}
    return entries | {"weight": codes}, functional.dequantize_4bit(codes, state)


def read(entries):
    return gr.QTensor.from_checkpoint(entries, "bitsandbytes")


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("k", "size", "group"), [(576, 64, 64), (96, 64, 32), (384, 256, 128), (75, 64, None)]
)
def test_four_bits(name, nested, k, size, group):
    entries, values = four_bit(37, k, name, blocksize=size, compress_statistics=nested)
    q = read(entries)
    torch.testing.assert_close(q.dequantize(), values, rtol=0, atol=0)
    assert q.format == (name if group else "f32")
    assert not group or q.parts["scales"].shape == (37, k // group)


def test_eight_bits():
    codes, largest, _ = functional.int8_vectorwise_quant(torch.randn(5, 40).half())
    entries = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0).byte()}
    values = functional.int8_vectorwise_dequant(codes, largest)
    torch.testing.assert_close(read(entries).dequantize(), values, rtol=2**-22, atol=0)
    with pytest.raises(gr.InvalidRequest, match="weight_format says"):
        read(entries | {"weight_format": torch.tensor(1).byte()})


def test_a_missing_or_damaged_entry_is_named():
    entries, _ = four_bit(8, 64, compress_statistics=True)
    state = json.loads(bytes(entries[STATE].tolist()))
    faults = [
        ("weight.quant_map", entries["weight.quant_map"].flip(0)),
        ("weight.nested_absmax", torch.tensor([torch.nan])),
        *(
            (STATE, torch.tensor(list(json.dumps(state | change).encode())).byte())
            for change in ({"blocksize": 0}, {"quant_type": "fp4"}, {"shape": [8]}, {"new": 1})
        ),
        *((name, t[:-1]) for name, t in entries.items()),
    ]
    for name, t in faults:
        with pytest.raises(gr.InvalidRequest, match=f"checkpoint: [^(]*{name}"):
            read(entries | {name: t})
    for name in entries:
        with pytest.raises(gr.InvalidRequest, match=f"'{name}'.* is missing"):
            read({key: t for key, t in entries.items() if key != name})
