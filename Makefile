# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that fits the driver: cuda12, cuda13, or none without one.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p' | head -1)
CUDA ?= $(if $(DRIVER),$(if $(filter 10 11 12,$(DRIVER)),cuda12,cuda13))

.PHONY: demo test lint spills sanitize benchmark

demo: $(VENV)/has-run-$(CUDA)
	$(BIN)/cuqmv demo $(if $(FILE),"$(FILE)")

# The tests compile kernels with NVRTC, which needs no driver.
DEV := $(VENV)/has-dev-$(or $(CUDA),cuda13)

# What the tests of other libraries' arrays and of the examples need. Without one, its tests skip.
FRAMEWORKS ?= torch==2.13.0 'jax$(if $(CUDA),[$(CUDA)])' transformers

test: lint $(VENV)/has-frameworks
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 12

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

spills: $(DEV)
	$(BIN)/python -m tests.support.instantiations

sanitize: $(DEV)
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			$(BIN)/python -m tests.sanitize || exit; \
	done

benchmark: $(DEV)
	$(BIN)/pip install -q -e '.[peers]'
	LD_LIBRARY_PATH="$$(echo $(abspath $(VENV))/lib/*/site-packages/nvidia/cu13/lib):$$LD_LIBRARY_PATH" \
		$(BIN)/python -m benchmarks.products

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-run-$(CUDA): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/has-frameworks: Makefile $(DEV)
	$(BIN)/pip install -q pip $(FRAMEWORKS)
	touch $@

$(VENV)/has-dev-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev,$*]'
	touch $@
