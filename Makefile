PYTHON ?= python3
# Each test that starts Python would otherwise compile torch and gradproof again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

.PHONY: demo test test-all test-newest lint docs

demo: .venv/installed  ## Check a faulty script, then its fix
	$(BIN)/gradproof demo

test: .venv/installed-dev  ## The quick tests
	$(BIN)/pytest -q -n auto --dist worksteal

test-all: .venv/installed-dev  ## The slow ones too: every architecture, op_db, real models
	$(BIN)/pytest -q -n auto --dist worksteal -m ""

# TORCH=2.10.0 picks a version, PYTHON a Python, and TESTS a part.
TESTS ?= tests/analysis tests/capture tests/checks tests/comparing tests/numeric tests/ops
LIBRARIES ?= transformers
test-newest:  ## The quick tests, in an environment of their own with the newest torch
	$(PYTHON) -m venv .venv-torch$(TORCH)
	.venv-torch$(TORCH)/bin/pip install -q -U --no-compile torch$(if $(TORCH),==$(TORCH)) -e . \
		numpy scipy pytest pytest-xdist hypothesis expecttest $(LIBRARIES)
	.venv-torch$(TORCH)/bin/pytest -q -n auto --dist worksteal $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed  ## Write docs/rules.md from the rules' docstrings
	$(BIN)/python tests/rule_pages.py > docs/rules.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch
	$(BIN)/pip install -q --no-compile -c constraints.txt -e . numpy
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@
