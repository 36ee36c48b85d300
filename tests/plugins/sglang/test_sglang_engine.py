"""SGLang's whole engine, in its own processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.plugins.serving.checkpoints import OLDER_QWEN, QWEN_MOE, save, write
from tests.plugins.sglang.layers import OPTIONS

pytestmark = pytest.mark.sglang

PROMPTS = [[5, 17, 99, 3, 64], [120, 8]]


def test_an_int4_mixture_says_what_transformers_does_of_its_dense_twin(tmp_path, fresh_processes):
    folder, _, twin = write(tmp_path / "model", "W4A16", experts="older")
    twin = save(tmp_path / "twin", twin, **QWEN_MOE | OLDER_QWEN)
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    wanted = [
        model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=None)[0, -8:].tolist()
        for prompt in PROMPTS
    ]
    options = OPTIONS | {"model_path": str(folder), "quantization": "gemm_router"}
    # Random weights have near ties, which bfloat16 would break another way.
    options |= {"dtype": "float32", "chunked_prefill_size": 8, "max_running_requests": 2}
    script = Path(__file__).with_name("generate.py")
    ran = subprocess.run(
        [sys.executable, script, json.dumps(options | {"log_level": "info"}), json.dumps(PROMPTS)],
        env=os.environ | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/ranks"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert f"tokens: {wanted}" in ran.stdout, ran.stdout + ran.stderr
    assert "Routing model.layers.*.mlp.experts: int4" in ran.stdout + ran.stderr
