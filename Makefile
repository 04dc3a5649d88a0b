# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.core
	$(BIN)/gendisc compare

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/.benchmark
	mkdir -p build
	$(BIN)/python scripts/benchmarks/run.py --json build/benchmark.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# What is used of dynamax and PGMax needs none of their other dependencies. PGMax's `tests` package would hide ours.
.venv/.benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m pip install --quiet --no-deps dynamax pgmax
	rm -rf .venv/lib/*/site-packages/tests
	touch $@
