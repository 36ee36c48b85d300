# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
VENDORS := .venv/vendors
NATIVE := setup.py $(wildcard gemm_router/routing/dispatch/*.[ch]) $(shell find backends/gemm_router_cpu/csrc -type f)
# Build and test with this version. It is installed first, so that nothing else picks another.
TORCH := torch==2.13.0
TORCH_oldest := torch==$(shell sed -n 's/.*"torch>=\(.*\)",/\1/p' pyproject.toml)
TORCH_newest := torch
# That of torch 2.14, the newest that is supported. The oldest is in pyproject.toml.
NEWEST_TRITON := triton==3.8.*
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
WHEELS := build/wheels
GPU_PYTHON ?= 3.12
FOR_GPU_MACHINE := --only-binary :all: --python-version $(GPU_PYTHON)
# With two workers on few cores, OpenMP threads that spin would starve each other.
TESTING := OMP_WAIT_POLICY=passive
WORKERS := -q -n 2 --strict-imports
# A worker that runs out takes tests from the end of the other's list, so neither ends alone.
BALANCED := $(WORKERS) --dist worksteal
# A build is named by its sources and its compiler, so a later run needs only those that changed.
# Without the equals sign, pytest would take the folder for one of tests once it exists.
KERNELS := --kernel-cache=.venv/kernels
# With no models to hand, a test that lacks the `network` marker fails here.
OFFLINE := $(TESTING) HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models

# The tests start Python many times, and some environments are installed without bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-oldest-torch test-newest-torch test-install test-vendors test-vllm
.PHONY: test-sglang test-arm wheel lint bench soak gpu-report gpu-wheels

demo: .venv/examples .venv/built
	$(BIN)/python examples/generate.py

test: .venv/dev .venv/built
	$(TESTING) $(BIN)/pytest $(BALANCED) --network

test-quick: .venv/dev .venv/built
	$(OFFLINE) $(BIN)/pytest $(BALANCED) -m "not slow"

test-oldest-torch test-newest-torch: test-%-torch: .venv/%-torch/ready .venv/dev .venv/built
	$(<D)/bin/python -c "import torch; print('torch', torch.__version__)"
	$(OFFLINE) $(<D)/bin/python -m pytest $(BALANCED) -m "not slow"

# The optional stacks have an environment of their own, so that `make test` sees what users without them do.
test-vendors: $(VENDORS)/ready .venv/newest-triton/ready
	$(TESTING) $(VENDORS)/bin/pytest $(WORKERS) $(KERNELS) --dist loadfile -m vendors
	$(TESTING) PYTHONPATH="$(CURDIR)/.venv/newest-triton" $(VENDORS)/bin/pytest $(BALANCED) $(KERNELS) \
		$(addprefix tests/backends/triton/test_triton_,compile.py launch.py kernels.py)

# The series before gets only the tests that show what changes between releases.
test-vllm: .venv/vllm/ready .venv/built
	$(TESTING) .venv/vllm/bin/python -m pytest -q -m vllm
	$(TESTING) PYTHONPATH="$(CURDIR)/.venv/vllm/previous" .venv/vllm/bin/python -m pytest -q -m "vllm and every_series"

test-sglang: .venv/sglang/ready .venv/built
	$(TESTING) .venv/sglang/bin/python -m pytest -q -m sglang

test-arm: .venv/dev .venv/built
	$(TESTING) $(BIN)/pytest -q tests/backends/cpu/test_cpu_neon.py --strict-imports

# One for every Python from 3.11, and every system that torch's own wheels run on. Its kernels use
# the OpenMP runtime that torch brings, so auditwheel must not bundle another.
wheel: .venv/wheel
	rm -rf dist/gemm_router-* build/dist
	$(BIN)/python -m build -q -o build/dist
	$(BIN)/python -m zipfile -l build/dist/*.whl | grep -c 'abi3\.so' | grep -qx 2 \
		|| { echo "A native module did not compile; see python -m build's output"; exit 1; }
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair -w dist --exclude libgomp.so.1 \
		--plat manylinux_2_28_$(shell uname -m) --only-plat build/dist/*.whl

test-install: wheel .venv/dev .venv/built
	$(BIN)/pytest -q tests/packaging/test_install.py --strict-imports --network

# What takes too long or too much memory for CI: 10 GB, and over twenty minutes.
soak: .venv/dev .venv/built
	$(BIN)/pytest -q -s tests/test_soak.py --strict-imports

lint: .venv/dev .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench .venv/built
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/products.py $(if $(GGML),--ggml $(GGML))
	$(BIN)/python benchmarks/products.py int8-a8 packed-f32 --encoders --real
	$(BIN)/python benchmarks/tokens.py $(if $(GGML),--ggml $(GGML))
	$(BIN)/python benchmarks/encoder.py
	$(BIN)/python benchmarks/ceilings.py shares
	$(BIN)/python benchmarks/ceilings.py reads
	$(BIN)/python benchmarks/ceilings.py invariance
	$(BIN)/python benchmarks/cliffs.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/tuning.py choices
	$(BIN)/python benchmarks/tuning.py layouts

# This one sets up nothing: it runs offline, with $(PYTHON)'s own torch. REHEARSE=1 needs no GPU.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(if $(wildcard $(WHEELS)),--wheels $(WHEELS)) $(if $(REHEARSE),--rehearse)

# What gpu-report needs besides torch, to carry to a machine that has no network.
gpu-wheels: .venv/torch
	$(BIN)/pip download -q -d $(WHEELS) $(FOR_GPU_MACHINE) filelock platformdirs pluggy pydantic typer
	$(BIN)/python .ci/requirements.py cutlass | $(BIN)/pip download -q -d $(WHEELS) $(FOR_GPU_MACHINE) --no-deps -r /dev/stdin

.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	touch $@

.venv/core: pyproject.toml .venv/torch
	$(BIN)/python .ci/requirements.py | $(BIN)/pip install -q $(TORCH) -r /dev/stdin
	touch $@

# An extra's requirements alone: installing the package with it would compile the kernels again.
.venv/examples .venv/bench .venv/dev .venv/wheel: .venv/core
	$(BIN)/python .ci/requirements.py $(@F) | $(BIN)/pip install -q $(TORCH) -r /dev/stdin
	touch $@

.venv/built: $(NATIVE) .venv/core
	@echo "Compiling the CPU kernels, which takes a few minutes"
	rm -f backends/gemm_router_cpu/_native*.so gemm_router/routing/dispatch/_fast_path*.so
	$(BIN)/pip install -q --no-deps -e .
	touch $@

$(VENDORS)/packages: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(PYTHON) .ci/requirements.py vendors | $(@D)/bin/pip install -q $(TORCH) -r /dev/stdin
	touch $@

# With no compiler, it shares the kernels that .venv built.
$(VENDORS)/ready: $(VENDORS)/packages .venv/built
	CC=false CXX=false $(@D)/bin/pip install -q --no-warn-conflicts -e .
	touch $@

# Each holds only a torch, which is 5 GB with its CUDA libraries. The rest, kernels too, is .venv's.
.venv/oldest-torch/ready .venv/newest-torch/ready: .venv/%-torch/ready: pyproject.toml .venv/torch
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q --no-compile --no-cache-dir "$(TORCH_$*)"
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/rest.pth"
	touch $@

.venv/newest-triton/ready: Makefile .venv/torch
	rm -rf $(@D)
	$(BIN)/pip install -q --no-deps --no-compile --target $(@D) "$(NEWEST_TRITON)"
	touch $@

.venv/vllm/ready: $(wildcard tests/plugins/vllm/*.txt)
.venv/sglang/ready: $(wildcard tests/plugins/sglang/*.txt)
.venv/vllm/ready .venv/sglang/ready: .venv/%/ready: .ci/engine.sh .venv/dev
	PYTHON=$(BIN)/python bash .ci/engine.sh $* $(@D)
	touch $@
