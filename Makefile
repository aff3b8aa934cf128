PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-slow test-sweeps test-gpu test-browser test-pythons test-remote lint

install: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

demo: $(READY)
	$(BIN)/knowstream all --run runs/demo --model HuggingFaceTB/SmolLM2-135M \
		--dataset sample --limit 22 --with 'build-passages --subjects given' \
		--with 'causal-tracing --limit 1 --samples 3 --roles all'

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test-slow: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m slow

# What CI has no time for: the same tests on the other model families and at more moments of
# failure, and every script under the oldest and the newest versions. Needs micromamba.
test-sweeps: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m sweep
	tests/pythons.sh --sweep

# Needs a CUDA device.
test-gpu: $(READY)
	KNOWSTREAM_TEST_GPU=real $(BIN)/python -m pytest -m gpu

# Needs Chromium on PATH.
test-browser: $(READY)
	$(BIN)/python -m pytest -m browser

# Needs micromamba.
test-pythons: $(READY)
	tests/pythons.sh

# Needs Linux, root and micromamba: the server runs in a network namespace.
test-remote: $(READY)
	KNOWSTREAM_NDIF_CACHES=withheld tests/ndif/run.sh $(BIN)/python -m pytest -m server
	KNOWSTREAM_NDIF_DTYPE=bfloat16 KNOWSTREAM_NDIF_TIMEOUT=20 \
		tests/ndif/run.sh $(BIN)/python -m pytest -m strict_server

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
