# On macOS and some Linux systems, python3 is older than 3.15.
PYTHON ?= $(shell for python in python3 python3.15; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$python && break; done)
BIN = .venv/bin

.PHONY: demo test test-all lint bench docs lock

demo: .venv/ready
	$(BIN)/cleveragents demo

test: .venv/ready
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow'

test-all: test
	$(BIN)/pytest -n auto --dist worksteal -m slow

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python benchmarks/overhead.py $(ARGS)
	for name in subplans startup history serving hooks wide; do $(BIN)/python benchmarks/$$name.py || exit; done

docs: .venv/ready
	$(BIN)/python docs/generate.py > docs/reference.md

# Refreshes the exact versions that .venv is installed from. The output names no package index.
lock: .venv/ready
	$(BIN)/uv pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml

.venv/ready: pyproject.toml requirements.lock
	$(or $(PYTHON),$(error Python 3.15 or newer is required. Install it, or pass PYTHON=/path/to/python)) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-deps --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
