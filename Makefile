# Each target makes the virtual environment that it needs, so Python 3.10 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs clean

demo: $(VENV)/has-plot
	$(BIN)/python -m treadle demo

# This skips the tests that need PyTorch, JAX, MPI or Jupyter, which can be gigabytes. `test-all` installs them.
test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto -rfEs

test-all: $(VENV)/has-test-all
	$(MAKE) test

# Examples import the optional packages, which pyright must see.
lint: $(VENV)/has-lint $(VENV)/has-test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/zensical build --strict
	@echo "The manual is at build/site/index.html"

clean:
	rm -rf $(VENV) build dist .cache .*_cache

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
