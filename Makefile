PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint bench study

install: $(INSTALLED)

# torch goes first, so that DeepSpeed's build finds it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/gd2po train --config configs/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup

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
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.speed $(ARGS)

study: $(INSTALLED)
	$(BIN)/python -m benchmarks.study $(ARGS)
