PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test cuda lint bench bench-snapshots clean

demo: $(VENV)/built
	$(BIN)/snugfit demo

test: $(VENV)/built
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

cuda: $(VENV)/built
	$(BIN)/pytest -rs tests/gpu tests/snapshots/test_cuda.py -k cuda $(ARGS)
	$(BIN)/python -m benchmarks cuda

lint: $(VENV)/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

bench-snapshots: $(VENV)/built
	$(BIN)/pip install --quiet zipnn zstandard
	$(BIN)/python -m benchmarks.snapshots $(ARGS)

clean:
	rm -rf $(VENV) build dist src/*.egg-info src/snugfit/*/*.so

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/installed pyproject.toml setup.py $(wildcard native/*/*)
	$(BIN)/pip install --quiet --editable '.[all]'
	touch $@
