PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable

.PHONY: report lab test lint

report: .venv/.installed
	$(BIN)/workbench run --out results/quickstart

lab: .venv/.installed
	$(BIN)/jupyter lab notebooks

# Compiled first, because each of the many child processes would do it again where Python may not write bytecode.
test: .venv/.installed-for-tests
	$(BIN)/python -m compileall -q workbench
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/nbstripout --verify notebooks/*.ipynb

# uv installs this stack several times as fast as pip.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/.installed-for-tests: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) ".[test]"
	touch .venv/.installed $@
