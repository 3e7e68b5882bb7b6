PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
PYTHONS ?= 3.11 3.15
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test lint conformance installs report

demo: $(VENV)/.installed
	$(BIN)/infer -m HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal --thorough \
		tests/conformance tests/architectures tests/gpu tests/cpu tests/examples tests/docs tests/engine/test_leaks.py

installs: $(INSTALLED)
	INFER_TEST_PYTHONS="$(PYTHONS)" $(BIN)/pytest --thorough tests/installs

report: $(INSTALLED)
	$(BIN)/python -m benchmarks.devices report.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
