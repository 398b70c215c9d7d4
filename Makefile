PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint docs

demo: .venv/installed  ## Check a faulty script, then its fix
	$(BIN)/gradproof demo

test: .venv/installed-dev  ## The quick tests
	$(BIN)/pytest -q -n auto --dist worksteal

test-all: .venv/installed-dev  ## The slow ones too: every architecture, op_db, real models
	$(BIN)/pytest -q -n auto --dist worksteal -m ""

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed  ## Write docs/rules.md from the rules' docstrings
	$(BIN)/python tests/rule_pages.py > docs/rules.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e . numpy
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@
