PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
VLLM := .venv-vllm

.PHONY: install demo test test-fast test-deepspeed test-vllm test-gpu lint bench study

install: $(INSTALLED)

# torch goes first, so that DeepSpeed's build finds it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# vLLM's CPU build needs versions of its own. torch goes first, so that nothing else chooses its build.
$(VLLM)/.installed: pyproject.toml constraints.txt tests/vllm/requirements.txt
	$(PYTHON) -m venv --clear $(VLLM)
	grep -vE '^(numpy|transformers)==' constraints.txt | cat - tests/vllm/requirements.txt > $(VLLM)/constraints.txt
	$(VLLM)/bin/pip install --quiet --no-compile -c $(VLLM)/constraints.txt torch
	$(VLLM)/bin/pip install --quiet --no-compile -c $(VLLM)/constraints.txt -e ".[judge]" pytest pytest-timeout pyyaml
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps -r tests/vllm/requirements.txt
	$(VLLM)/bin/python tests/vllm/name_as_vllm.py
	touch $@

demo: $(INSTALLED)
	$(BIN)/gd2po train --config configs/demo.yaml

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup -m "not deepspeed" $(ARGS)

test-fast: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

# Each of these tests has two processes of its own.
test-deepspeed: $(INSTALLED)
	$(BIN)/pytest -m deepspeed $(ARGS)

# Python compiles only the modules that the tests import, and must keep them for the processes that vLLM starts.
test-vllm: $(VLLM)/.installed
	PYTHONDONTWRITEBYTECODE= $(VLLM)/bin/pytest tests/vllm $(ARGS)

# Under 25 minutes. It downloads only the Hub's kernels. ARGS="--parts speed" runs one part.
test-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.advantages
	$(BIN)/python -m benchmarks.rewards
	$(BIN)/python -m benchmarks.diagnose
	$(BIN)/python -m benchmarks.slow_rewards
	$(BIN)/python -m benchmarks.served
	$(BIN)/python -m benchmarks.verify
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.balance $(ARGS)
	$(BIN)/python -m benchmarks.speed $(ARGS)

study: $(INSTALLED)
	$(BIN)/python -m benchmarks.study $(ARGS)
