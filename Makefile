# Each target installs what it needs into .venv, so Python 3.11 and make are enough.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-exporters lint benchmark clean

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/python -m pytest -n 2 -q $(ARGS)

# ARGS=--whole adds the cases that are not in CI's sample.
test-exporters: .venv/has-test .venv/has-exporters
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -q tests/exporters $(ARGS)

lint: .venv/has-test .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
