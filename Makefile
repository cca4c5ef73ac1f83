PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The tests start many interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

OLDEST_PYTHON ?= python3.10
OLDEST_TORCH := 2.10.0
NEWEST_TORCH := 2.14.1

# What leans most on torch's internals, and the stored formats.
NEWEST_TESTS := $(addprefix tests/memory/test_,$(addsuffix .py,\
	other_torches autograd dropped_tensors generators sizes exactness tiling_rules)) \
	tests/snapshots/test_formats.py tests/optim/test_in_backward.py tests/optim/test_compact.py

CUDA_TESTS := tests/gpu tests/snapshots/test_cuda.py -k cuda

# The first torch that allocates with mimalloc on aarch64.
ARM_TORCH ?= 2.10.0
ARM_ROOT := build/arm/root-$(ARM_TORCH)
ARM_PYTEST = -m pytest -v --timeout 1800 $(or $(ARGS),$(shell cat tools/arm/tests.txt))

.PHONY: demo test test-newest cuda cuda-mock versions arm arm-user arm-exchange lint clean
.PHONY: bench bench-cuda-mock bench-every-weight bench-frozen bench-scripts bench-snapshots endurance
.SECONDARY:

demo: $(VENV)/built
	$(BIN)/snugfit demo

test: $(VENV)/built
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-newest: build/versions/newest/built
	build/versions/newest/bin/pytest -n 2 --dist worksteal $(NEWEST_TESTS)

# With the machine's own torch, as a Jetson has, and no network.
cuda: export PYTHONPATH := $(CURDIR)/src$(PYTHONPATH:%=:%)
cuda:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest -n auto --maxprocesses 8 --require-cuda $(CUDA_TESTS) $(ARGS)
	$(PYTHON) -m pytest -n auto --maxprocesses 4 tests/compute/test_operators.py tests/compute/test_in_runtime.py
	$(PYTHON) -m benchmarks cuda

# torch's CUDA build with no GPU. It takes gigabytes, and x86-64.
MOCK := LD_PRELOAD=$(CURDIR)/build/mock/libcuda.so.1 LD_LIBRARY_PATH=$(CURDIR)/build/mock
cuda-mock: build/mock/libcuda.so.1
	$(MOCK) build/versions/newest/bin/pytest -n 2 --dist worksteal --require-cuda $(or $(ARGS),$(CUDA_TESTS))

versions: versions-oldest versions-newest

versions-%: build/versions/%/built
	build/versions/$*/bin/pytest $(ARGS)

arm: arm-user arm-exchange arm-16k arm-64k

# qemu 7.2 ignores MREMAP_DONTUNMAP in its own records, and reports a dropped tensor as unmapped.
arm-user: $(ARM_ROOT)/built
	$(ARM_ROOT)/usr/bin/emulated-python $(ARM_PYTEST) --deselect tests/memory/test_dropped_tensors.py

arm-exchange: $(ARM_ROOT)/built
	rm -rf build/arm/exchange
	$(BIN)/python tools/arm/exchange.py build/arm/exchange
	$(ARM_ROOT)/usr/bin/emulated-python tools/arm/exchange.py build/arm/exchange
	$(BIN)/python tools/arm/exchange.py build/arm/exchange

arm-%k: $(ARM_ROOT)/built build/arm/kernels/%k
	tools/arm/machine.sh build/arm/kernels/$*k $(ARM_ROOT) $(ARM_PYTEST)

lint: $(VENV)/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

bench-cuda-mock: build/mock/libcuda.so.1
	$(MOCK) PYTHONPATH=tests build/versions/newest/bin/python -m benchmarks cuda-mock $(ARGS)

bench-snapshots: $(VENV)/built
	$(BIN)/pip install --quiet zipnn zstandard
	$(BIN)/python -m benchmarks.snapshots $(ARGS)

bench-frozen: $(VENV)/built build/llama
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/peers bitsandbytes
	$(BIN)/python -m benchmarks.frozen $(ARGS)

bench-every-weight: $(VENV)/built
	$(BIN)/python -m benchmarks.every_weight $(ARGS)

bench-scripts: build/scripts/built
	build/scripts/bin/python -m benchmarks.scripts $(ARGS)

endurance: $(VENV)/built
	PYTHONPATH=tests $(BIN)/python -m endurance $(ARGS)

clean:
	rm -rf $(VENV) build dist src/*.egg-info src/snugfit/*/*.so

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/installed pyproject.toml setup.py $(wildcard native/*/*)
	$(BIN)/pip install --quiet --editable '.[all]'
	touch $@

build/versions/oldest/installed: PYTHON := $(OLDEST_PYTHON)
build/versions/oldest/installed: TORCH := $(OLDEST_TORCH)
build/versions/newest/installed: TORCH := $(NEWEST_TORCH)
build/versions/%/installed: requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|import-linter|mypy|ruff)\b' $< > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet torch==$(TORCH) -r $(@D)/requirements.txt
	touch $@

build/versions/%/built: build/versions/%/installed pyproject.toml setup.py $(wildcard native/*/*)
	$(@D)/bin/pip install --quiet --editable '.[all]'
	touch $@

build/scripts/installed: benchmarks/scripts/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

build/scripts/built: build/scripts/installed pyproject.toml setup.py $(wildcard native/*/*)
	$(@D)/bin/pip install --quiet --editable .
	touch $@

# NVIDIA's wheel lacks a few of the headers that its own include. Triton's has them.
build/mock/libcuda.so.1: tests/support/mock_cuda.c build/versions/newest/built
	mkdir -p $(@D)
	packages=$$(echo build/versions/newest/lib/*/site-packages) && $(CC) -O2 -std=gnu2x -shared -fPIC -o $@ $< \
		-I $$packages/nvidia/cu13/include -I $$packages/triton/backends/nvidia/include
	ln -sf $(@F) $(@D)/libnvidia-ml.so.1

# The tests' oracle for GGUF files.
build/llama:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=*=cpu*'

$(ARM_ROOT)/unpacked: tools/arm/unpack.sh
	tools/arm/unpack.sh $(@D) $(ARM_TORCH)
	touch $@

$(ARM_ROOT)/built: $(ARM_ROOT)/unpacked $(VENV)/built $(shell find native src/snugfit -type f ! -name '*.pyc')
	CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ $(BIN)/python setup.py --quiet build \
		--build-base build/arm/objects --build-lib $(@D)/usr/lib/python3/dist-packages
	touch $@

build/arm/kernels/%k: tools/arm/kernel.config
	tools/arm/kernel.sh $* $@
