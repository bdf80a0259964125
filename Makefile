# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# With a working NVIDIA driver, JAX's CUDA plugin comes too.
EXTRAS ?= test$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)
# More arguments for pip, such as a version of jax, and for pytest and the benchmark.
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
native = $(shell find $(1) -name build -prune -o -type f \
	\( -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' \) -print)
NATIVE := $(call native,ffi examples)

.PHONY: demo test test-slow lint benchmark fuzz gpu-check check-install

demo: $(VENV)/installed
	$(BIN)/python examples/contract_network.py $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 16 --dist worksteal -m 'not slow' $(ARGS)

# The physics examples, two processes over loopback, and other long checks.
test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 16 -m slow $(ARGS)

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Needs a GPU. For example: make fuzz ARGS='--seed 1 --seconds 300'
fuzz: $(VENV)/installed
	$(BIN)/python -m fuzz $(ARGS)

# The suite, the fuzzers and the sanitizer. It downloads nothing: without $(VENV) it uses $(PYTHON).
gpu-check: INSTALLED = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(INSTALLED) -m pip install --quiet --no-index --no-build-isolation --no-deps --editable .
	$(INSTALLED) -m tests.gpu_check $(ARGS)

# Makes environments of its own, outside the checkout. Needs Python 3.12 or newer.
check-install:
	PYTHON=$(PYTHON) tests/install.sh

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(call native,tenferro_jax tests)
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

$(VENV)/linters: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@
