PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
PYTHONS ?= 3.11 3.15
INFER_TEST_RADV ?= $(abspath $(VENV))/radv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test lint conformance installs agents report

demo: $(VENV)/.installed
	$(BIN)/infer -m HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" </dev/null

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(INSTALLED)
	-test -d $(INFER_TEST_RADV) || tests/drivers/fetch_radv.sh $(INFER_TEST_RADV)  # Only on Debian. Elsewhere its tests skip.
	INFER_TEST_RADV=$(INFER_TEST_RADV) $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal --thorough \
		tests/conformance tests/architectures tests/gpu tests/cpu tests/examples tests/docs tests/engine/test_leaks.py \
		tests/text tests/cuda tests/vulkan tests/drivers tests/benchmarks tests/placement tests/lora tests/quantize tests/vision

installs: $(INSTALLED)
	INFER_TEST_PYTHONS="$(PYTHONS)" $(BIN)/pytest --thorough tests/installs

agents: $(INSTALLED)
	npm install --silent --no-save --prefix $(VENV)/agents @openai/codex @anthropic-ai/claude-code
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/agents trl==1.20.0  # For its copies of the chat templates.
	INFER_TEST_AGENTS=$(VENV)/agents/node_modules/.bin INFER_TEST_CHAT_TEMPLATES=$(VENV)/agents/trl/chat_templates \
		$(BIN)/pytest --thorough tests/server/test_agents.py

# It must work with no network. So it installs only when EXTRAS is given, and has never been installed.
report: $(if $(filter file,$(origin EXTRAS)),,$(filter-out $(wildcard $(INSTALLED)),$(INSTALLED)))
	@test -x $(BIN)/infer || { echo "Nothing is installed in $(VENV). Add EXTRAS=cuda,vulkan,webgpu,opencl, or see docs/your-gpu.md."; exit 1; }
	$(BIN)/python -m benchmarks.devices report.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
