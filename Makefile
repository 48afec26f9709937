PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHECK_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
WHEELS ?= dist
REPORT ?= gpu-report.md

.PHONY: demo test check-gpu wheel lint format docs

demo: $(VENV)/.installed
	$(BIN)/lmkiln demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# It installs nothing, so that it runs without a network. It needs lmkiln and transformers.
check-gpu:
	$(CHECK_PYTHON) benchmarks/check_gpu.py $(REPORT)

# It carries the kernels for x86-64, so its users need no compiler.
wheel: $(VENV)/.installed-dev
	HATCH_BUILD_HOOKS_ENABLE=true $(BIN)/python -m hatchling build -t wheel -d $(WHEELS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python docs/write_settings.py > docs/settings.md

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.installed
