PYTHON ?= python3
VENV ?= .venv
NEWEST_PYTHON ?= 3.14
BIN := $(VENV)/bin

# Without cached bytecode the engines start about four times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-models test test-quick test-vllm test-lmms test-wheel lint profiles docs environments

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

demo-models: $(VENV)/.demo
	$(BIN)/python examples/small_models.py

# One thread a process, or they would fight over PyTorch's cores. Reordering would leave the slowest files, which have
# the fewest tests, until last.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder --durations=10

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest -m "not slow"

# The newest vLLM, with a stub in the model's place. It needs no GPU and no compiler.
test-vllm: $(VENV)/vllm/.installed
	OMP_NUM_THREADS=1 $(VENV)/vllm/bin/python -m pytest --numprocesses=2 --dist=loadfile tests/pacing/real_vllm

test-lmms: $(VENV)/lmms/.installed
	$(VENV)/lmms/bin/python -m pytest tests/video/test_lmms_eval.py

# The built wheel, away from the source, on the newest Python for which all our dependencies have wheels.
test-wheel: $(VENV)/newest/.installed
	rm -rf $(VENV)/newest/work && mkdir $(VENV)/newest/work
	cp -r benchmarks calibration deploy docs examples measurements tests *.md LICENSE Makefile pyproject.toml $(VENV)/newest/work
	cd $(VENV)/newest/work && OMP_NUM_THREADS=1 ../bin/python -m pytest --numprocesses=2 --dist=loadfile -m "not slow" --ignore=tests/docs

docs: $(VENV)/.dev
	$(BIN)/python -m tests.docs.commands > docs/commands.md
	$(BIN)/python -m tests.docs.settings > docs/configuration.md

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

profiles: $(VENV)/.dev
	$(BIN)/python -m calibration.shipped measurements

environments: $(VENV)/.dev $(VENV)/newest/.installed

$(VENV)/vllm/.installed: $(VENV)/.dev .ci/install-beside
	.ci/install-beside $(VENV) $(VENV)/vllm vllm
	@touch $@

$(VENV)/lmms/.installed: $(VENV)/.dev .ci/install-beside
	.ci/install-beside $(VENV) $(VENV)/lmms lmms_eval "filelock<4"
	@touch $@

$(VENV)/newest/bin/python: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/newest --channel conda-forge python=$(NEWEST_PYTHON) pip

$(VENV)/newest/.installed: pyproject.toml $(shell find sweetspot serving salicache -type f ! -name '*.pyc') | $(VENV)/newest/bin/python
	rm -rf $(VENV)/dist && $(VENV)/newest/bin/python -m pip wheel --quiet --no-deps --wheel-dir $(VENV)/dist .
	$(VENV)/newest/bin/python -m pip install --quiet --no-compile --upgrade --upgrade-strategy eager "$$(ls $(VENV)/dist/*.whl)[dev]"
	$(VENV)/newest/bin/python -m pip install --quiet --no-deps --force-reinstall $(VENV)/dist/*.whl
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# $(VENV)/.EXTRA records that the extra is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	@echo "Installing SweetSpot with the '$*' extra into $(VENV). PyTorch makes this several GB."
	$(BIN)/python -m pip install $(if $(CI),--no-compile) --editable ".[$*]"
	@touch $@
