PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode the engines start about four times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint profiles

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --durations=10

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

profiles: $(VENV)/.dev
	$(BIN)/python -m sweetspot.shipped measurements

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# $(VENV)/.EXTRA records that the extra is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	@echo "Installing SweetSpot with the '$*' extra into $(VENV). PyTorch makes this several GB."
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@
