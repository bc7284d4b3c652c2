BIN := .venv/bin
VENV := .venv/.installed
PYTHON ?= $(if $(wildcard $(BIN)/pip),$(BIN)/python,python3)
CHECK_PYTHON := import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")

# Packages are installed without bytecode, so each of the tests' many processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

JOBS ?= 2
DOCKER ?= docker
# The nodes', which need not be this machine's.
PLATFORM ?= linux/amd64
REGISTRY ?=
TAG ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/lorakeet/Chart.yaml)
IMAGES ?= operator server-cpu server-cuda
image = $(REGISTRY:%=%/)lorakeet-$(1):$(TAG)

.PHONY: help python install programs test-programs demo test pytest test-node test-e2e lint cluster-up cluster-down images push kind generate lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-14s%s\n", $$1, $$2}' Makefile

python:
	@$(PYTHON) -c '$(CHECK_PYTHON)'

install: $(VENV) ## Make the Python environment, .venv/

# Little of torch and transformers is ever imported, so their files are compiled as they are needed.
$(VENV): pyproject.toml constraints.txt | python
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

programs: python ## Install the local cluster's programs from conda-forge, in .tools/
	@$(PYTHON) -m tools.programs

# Fetched while the Python environment is installed, so that no test waits for them.
test-programs: python
	@$(PYTHON) -m tools.programs --for-tests

demo: programs $(VENV) ## Serve a model and two adapters on a local cluster, then clean up
	@$(BIN)/python -m tools.demo

test: ## Lint, types, and every test that this machine can run
	$(MAKE) --jobs 2 test-programs install
	$(MAKE) --jobs 2 lint pytest

pytest: $(VENV)
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup

test-node: programs $(VENV) ## Build the images, boot a real node in QEMU, and run the end-to-end tests on it
	$(BIN)/python -m tools.vm --tag $(TAG) -- make test-e2e REGISTRY=

test-e2e: $(VENV) ## Run the end-to-end tests on the empty cluster that KUBECONFIG names
	E2E_REGISTRY=$(REGISTRY) E2E_TAG=$(TAG) $(BIN)/pytest tests/e2e --verbose -rP --timeout=3600 --durations=0

lint: $(VENV) ## Format, lint, import rules, types and the Dockerfile
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile

cluster-up: programs $(VENV) ## Start the local cluster with the chart installed, and leave it running
	@$(BIN)/python -m tools.local_cluster up

cluster-down: $(VENV) ## Stop it
	@$(BIN)/python -m tools.local_cluster down

images: $(IMAGES:%=image-%) ## Build the images (IMAGES="operator server-cuda" for fewer)

image-%:
	$(DOCKER) build --target $* --tag $(call image,$*) $(PLATFORM:%=--platform %) .

push: $(IMAGES:%=push-%) ## Build the images and push them to REGISTRY

push-%:
	$(if $(REGISTRY),,$(error say where to push: make push REGISTRY=registry.example.com/team))
	$(MAKE) image-$*
	$(DOCKER) push $(call image,$*)

kind: PLATFORM =
kind: image-operator image-server-cpu ## Install the chart and the CPU images on a kind cluster (needs kind and helm)
	kind get clusters | grep -qx lorakeet || kind create cluster --name lorakeet
	kind load docker-image --name lorakeet $(call image,operator) $(call image,server-cpu)
	helm upgrade --install lorakeet charts/lorakeet --kube-context kind-lorakeet --wait \
		--namespace lorakeet-system --create-namespace --set-string image.registry=$(REGISTRY),image.tag=$(TAG)

generate: $(VENV) ## Write the CRDs, their reference and the dashboards from their sources
	$(BIN)/python -m lorakeet_operator.resources.generate
	$(BIN)/python -m tools.dashboards

# Triton is left to torch, which names one exact version of it.
lock: ## Bring constraints.txt in step with pyproject.toml (needs uv; UPGRADE=NAME moves one pin)
	uv pip compile pyproject.toml --extra dev --python-version 3.11 --python-platform linux --quiet \
		--no-emit-package triton --no-annotate --custom-compile-command 'make lock' \
		$(UPGRADE:%=--upgrade-package %) --output-file constraints.txt
