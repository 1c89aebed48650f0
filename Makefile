# Each target makes the virtual environment that it needs, so Python 3.10 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint clean

demo: $(VENV)/has-plot
	$(BIN)/python -m treadle demo

# This skips the tests that need PyTorch or JAX, which can be gigabytes to download. `test-all` installs both.
test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto -rfEs

test-all: $(VENV)/has-test-all
	$(MAKE) test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) build dist .*_cache

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
