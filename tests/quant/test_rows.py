import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gemm_router as gr
from gemm_router import kit
from gemm_router.quant.layouts import known_layouts

INDEX = torch.tensor([[330, 0, 17], [17, 128, 255]])


def weights():
    dense = torch.randn(331, 256)
    yield gr.pack(dense.bfloat16())
    yield gr.quantize(dense, "int4", group_size=32, symmetric=False)
    yield gr.quantize(dense, "fp8", per="tensor")
    yield gr.QTensor.cat([gr.quantize(half, "nvfp4") for half in (dense[:200], dense[200:] * 3)])
    yield from (gr.quantize(dense, name) for name in ("int8", "fp8_block", "mxfp4", "nvfp4"))


def test_rows_equal_those_of_the_whole_weight_in_every_layout():
    many = torch.randint(331, (700,), dtype=torch.int32)
    for plain in weights():
        for weight in (plain, gr.pack(plain)):
            for index in (INDEX, INDEX[0, 0], INDEX[:0], many):
                want = plain.dequantize(torch.bfloat16)[index]
                assert torch.equal(kit.take_rows(weight, index, torch.bfloat16), want), weight


@pytest.mark.parametrize("row", [-1, 331])
def test_a_row_in_the_padding_is_refused(row):
    weight = gr.pack(gr.quantize(torch.randn(331, 64), "int8"))
    with pytest.raises(IndexError, match=f"row {row} is outside"):
        kit.take_rows(weight, torch.tensor([3, row]), torch.float32)


def test_a_loaded_graph_finds_the_layout_of_its_weight(monkeypatch):
    weight = gr.pack(gr.quantize(torch.randn(331, 64), "int8"))
    want = weight.dequantize()[INDEX]
    graph = make_fx(lambda index: kit.take_rows(weight, index, torch.float32))(INDEX * 0)
    monkeypatch.delitem(known_layouts, "cpu-panels-1")
    assert torch.equal(graph(INDEX), want)


def test_bad_arguments():
    with pytest.raises(gr.InvalidRequest, match="QTensor"):
        kit.take_rows(torch.ones(4, 4), INDEX, torch.float32)
    with pytest.raises(gr.InvalidRequest, match="int32 or int64"):
        kit.take_rows(gr.pack(torch.ones(4, 4)), INDEX.float(), torch.float32)
