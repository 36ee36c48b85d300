"""`vllm serve`, with its engine and its worker in their own processes, driven over HTTP."""

import sys

import psutil
import pytest

from benchmarks.serving import at_once, serving, stream
from paths import SUPPORT
from tests.plugins.serving.checkpoints import QWEN_MOE, save, write
from tests.plugins.vllm.engines import engine, generate

pytestmark = pytest.mark.vllm

PROMPTS = [[5, 17, 99, 3, 64], [120, 8], list(range(20, 47))]
OPTIONS = """--quantization gemm_router --skip-tokenizer-init --dtype float32 --enforce-eager
--max-model-len 64 --max-num-batched-tokens 24 --max-num-seqs 3 --kv-cache-memory-bytes 33554432
--gpu-memory-utilization 0.05 --compilation-config {"custom_ops":["none"]}"""


def test_it_streams_an_int4_mixture_to_several_clients_and_checks_nothing_late(
    tmp_path, fresh_processes
):
    folder, _, twin = write(tmp_path / "model", "W4A16", experts=True)
    twin = save(tmp_path / "twin", twin, **QWEN_MOE)
    with engine(twin, skip_tokenizer_init=True, dtype="float32") as llm:
        stock = generate(llm, [{"prompt_token_ids": prompt} for prompt in PROMPTS])

    command = [sys.executable, str(SUPPORT / "vllm_on_cpu.py"), "serve", str(folder)]
    with (log := tmp_path / "log").open("w") as file:
        try:
            with serving(command + OPTIONS.split(), file) as server:
                at_start = log.read_text()
                alone = stream(server.url, PROMPTS[0], 8)
                together = at_once(server.url, PROMPTS, 8)
                family = [first := psutil.Process(server.process.pid), *first.children(True)]
                sockets = [one for process in family for one in process.net_connections()]
        finally:
            print(log.read_text())
    assert alone.tokens == stock[0] and len(alone.times) > 1
    assert [answer.tokens for answer in together] == stock
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
    routed = [line for line in at_start.splitlines() if "mlp.experts: int4" in line]
    assert len(routed) == 1 and "Worker" in routed[0]
    checks = [text.count("gemm_router checks") for text in (at_start, log.read_text())]
    assert 0 < checks[0] == checks[1]
