PYTHON ?= python3
# Which Paddle to install: cpu or gpu. `make test` takes gpu where there are GPUs for two ranks.
SECOND_GPU = $(word 2,$(shell nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -x '[0-9]*'))
DEVICE ?= $(if $(and $(filter test,$(MAKECMDGOALS)),$(SECOND_GPU)),gpu,cpu)
# The two wheels own the same files, so they cannot share an environment.
VENV ?= .venv$(if $(filter gpu,$(DEVICE)),-gpu)
# More than two cores take, since ranks often wait for each other.
JOBS ?= 3
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(DEVICE)
NO_GPU_WHEEL = If pip found no paddlepaddle-gpu 3: set PIP_EXTRA_INDEX_URL to the index that Paddle's installation guide gives for your CUDA, or pass DEVICE=cpu.
NATIVE_SOURCES = $(shell find paddle_dtensor_ext/csrc tools -name '*.cc' -o -name '*.h' -o -name '*.cu')

.PHONY: setup demo test test-slow conformance lint format matrix bench

setup: $(READY)
	@$(BIN)/python -m compileall -q paddle_dtensor_ext
	@$(BIN)/python -m paddle_dtensor_ext build

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(DEVICE),examples,test,peers,lint]" $(if $(filter cpu,$(DEVICE)),paddlepaddle==3.3.1) \
	  $(if $(filter gpu,$(DEVICE)),|| { echo "$(NO_GPU_WHEEL)"; exit 1; })
	touch $@

demo: setup
	@$(BIN)/python examples/llama/demo.py $(if $(MODEL),--model $(MODEL)) $(if $(RANKS),--ranks $(RANKS))

test: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

conformance: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal --layouts $(or $(LAYOUTS),9) -k conformance $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

matrix: $(READY)
	$(BIN)/python tools/matrix.py $(ARGS)

bench: setup
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m tools.bench $(ARGS)
