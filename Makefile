PYTHON ?= python3
VENV ?= .venv
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)
IMAGE = $(if $(REGISTRY),$(REGISTRY)/)stoker-$(1):$(TAG)
CLUSTER ?= /var/tmp/stoker-cluster

# tools/install-tools.sh puts helm, kubectl and the others in .tools.
export PATH := $(abspath $(VENV))/bin:$(CURDIR)/.tools/bin:$(PATH)
BIN = $(VENV)/bin

.PHONY: help setup demo test lint e2e cluster-up cluster-down images push crds generate bench
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile

setup: $(VENV)/.installed ## Make .venv, with `stoker` and the development tools in it

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet -c constraints.txt -e . --group dev
	touch $@

demo: setup ## Encode photos and train a model on them, on this machine
	$(BIN)/python examples/demo/run.py $(ARGS)

lint: setup ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A file's tests share their models, so each file stays in one process.
test: lint ## Lint, then run every test that needs no cluster
	OMP_NUM_THREADS=1 $(BIN)/pytest --ignore=tests/e2e -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# The time limit leaves fixtures out, as the first one builds the images.
e2e: setup ## Build both images and test them on a real cluster (Linux, as root)
	test -n "$$STOKER_E2E_KUBECONFIG$$STOKER_E2E_CLUSTER" || tools/install-tools.sh e2e
	$(BIN)/pytest tests/e2e --verbose --durations=15 -o timeout_func_only=true $(ARGS)

cluster-up: setup ## Start a local cluster to keep between test runs
	tools/install-tools.sh e2e
	PYTHONPATH=tests $(BIN)/python -m support.cluster up $(CLUSTER)

cluster-down: ## Remove that cluster
	PYTHONPATH=tests $(BIN)/python -m support.cluster down $(CLUSTER)

images: ## Build both images; takes REGISTRY, TAG and BUILD_ARGS
	BUILDAH_LAYERS=true $(BUILDER) build $(BUILD_ARGS) --target operator -t $(call IMAGE,operator) .
	BUILDAH_LAYERS=true $(BUILDER) build $(BUILD_ARGS) --target worker -t $(call IMAGE,worker) .

push: ## Push both images to REGISTRY
	$(if $(REGISTRY),,$(error name a registry: make images push REGISTRY=registry.example.com/team))
	$(BUILDER) push $(PUSH_ARGS) $(call IMAGE,operator)
	$(BUILDER) push $(PUSH_ARGS) $(call IMAGE,worker)

crds: setup ## Write crds/ from the models
	$(BIN)/python -m stoker_api.crd

generate: crds ## Also write the API reference, the dashboards and deploy/
	$(BIN)/python -m tools.generate

bench: setup ## Time Stoker beside the tools that it replaces
	$(BIN)/python benchmarks/run.py $(ARGS)
