# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install -q

# The tests start many interpreters, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

# The extra that fits the driver: cuda12, cuda13, or none without one.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p' | head -1)
CUDA ?= $(if $(DRIVER),$(if $(filter 10 11 12,$(DRIVER)),cuda12,cuda13))

.PHONY: demo test suite lint spills sanitize benchmark figures

demo: $(VENV)/has-run-$(CUDA)
	$(BIN)/cuqmv demo $(if $(FILE),"$(FILE)")

# The tests compile kernels with NVRTC, which needs no driver.
EXTRA := $(or $(CUDA),cuda13)
DEV := $(VENV)/has-dev-$(EXTRA)

# PyPI's PyTorch is built for CUDA 12 up to 2.10, and for CUDA 13 from then on. It is always
# installed in one command with the extra, so that neither replaces the other's CUDA libraries.
TORCH := $(if $(filter cuda12,$(EXTRA)),torch==2.10.0,torch==2.13.0)

# What the tests of other libraries' arrays and of the examples need. Without one, its tests skip.
FRAMEWORKS ?= $(TORCH) 'jax$(if $(CUDA),[$(CUDA)])' transformers peft

test: $(VENV)/has-frameworks-$(EXTRA)
	$(MAKE) --no-print-directory -j2 lint suite

suite: $(VENV)/has-frameworks-$(EXTRA)
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal --durations 20

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

spills: $(DEV)
	$(BIN)/python -m tests.support.instantiations

sanitize: $(DEV)
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			$(BIN)/python -m tests.sanitize $$tool || exit; \
	done

# Humming looks for NVRTC on the library path.
WITH_PEERS := LD_LIBRARY_PATH="$$(echo $(abspath $(VENV))/lib/*/site-packages/nvidia/cu13/lib):$$LD_LIBRARY_PATH"

benchmark: $(VENV)/has-peers-$(EXTRA)
	$(WITH_PEERS) $(BIN)/python -m benchmarks.products

figures: $(VENV)/has-peers-$(EXTRA)
	$(WITH_PEERS) $(BIN)/python -m benchmarks.figures

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-run-$(CUDA): pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/has-frameworks-$(EXTRA): Makefile $(DEV)
	$(INSTALL) -e '.[dev,$(EXTRA)]' $(FRAMEWORKS)
	touch $@

$(VENV)/has-peers-$(EXTRA): Makefile $(DEV)
	$(INSTALL) -e '.[dev,peers,transformers,$(EXTRA)]' $(TORCH)
	touch $@

$(VENV)/has-dev-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev,$*]'
	touch $@
