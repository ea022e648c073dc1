# Each target makes what it needs in .venv. PYTEST_ARGS passes options on, as in: make test PYTEST_ARGS="--target cuda"
PYTHON ?= python3
BIN := .venv/bin
PYTEST_ARGS ?=

.PHONY: demo test lint dist

demo: .venv/installed
	$(BIN)/python -m glasstile.demo

test: lint
	$(BIN)/python -m compileall -q src  # or else, with PYTHONDONTWRITEBYTECODE set, every subprocess does it again
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

dist: .venv/installed
	$(BIN)/python -m pip install --quiet build
	$(BIN)/python -m build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@ .venv/installed
