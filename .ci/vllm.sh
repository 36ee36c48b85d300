#!/usr/bin/env bash
# Sets up .venv/vllm for `make test-vllm`: vLLM's own wheel, beside a torch for the CPU.
# Its requirements, and xgrammar's, name several GB of CUDA, so only what the tests import is installed.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv/vllm
install() { "$venv/bin/pip" install -q --no-compile --no-warn-conflicts "$@"; }

"${PYTHON:-python3}" -m venv "$venv"
install torch==2.13.0
install torch==2.13.0 -r tests/plugins/vllm/requirements.txt
install --no-deps --only-binary :all: vllm==0.33.0 xgrammar==0.2.8 apache-tvm-ffi==0.1.11
