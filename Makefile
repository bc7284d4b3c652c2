PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/.installed

.PHONY: help install demo test lint cluster-up cluster-down lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-14s%s\n", $$1, $$2}' Makefile

install: $(VENV) ## Make the Python environment, .venv/

$(VENV): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV) ## Serve a model and two adapters on a local cluster, then clean up
	@$(BIN)/python -m tools.demo

test: lint ## Lint, types, and every test that this machine can run
	$(BIN)/pytest

lint: $(VENV) ## Format, lint, import rules and types
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports
	$(BIN)/mypy

cluster-up: $(VENV) ## Start the local cluster with the chart installed, and leave it running
	@$(BIN)/python -m tools.local_cluster up

cluster-down: $(VENV) ## Stop it
	@$(BIN)/python -m tools.local_cluster down

# Triton is left to torch, which names one exact version of it.
lock: ## Bring constraints.txt in step with pyproject.toml (needs uv; UPGRADE=NAME moves one pin)
	uv pip compile pyproject.toml --extra dev --python-version 3.11 --python-platform linux --quiet \
		--no-emit-package triton --no-annotate --custom-compile-command 'make lock' \
		$(UPGRADE:%=--upgrade-package %) --output-file constraints.txt
