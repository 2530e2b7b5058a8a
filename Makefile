# Every target does its own set-up. docs/development.md describes them.

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

# The tiers compete for cores, so they run one at a time even under -j.
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: help demo demo-down test test-fast test-training test-slurm test-cluster test-te test-gpu lint format generate constraints setup

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-14s %s\n", $$1, $$2}' Makefile

demo: setup ## Start a cluster and train a small Llama on two nodes
	@hack/demo.sh

demo-down: ## Remove the demo's cluster, with its checkpoints
	@KUBETRON_CLUSTER=demo hack/cluster.sh down

# The images are built beside the fast tier, which leaves a core free. If that fails, test-cluster tries again.
test: setup ## Run every check, and every test but test-te and test-gpu
	@hack/cluster.sh images >.tools/images.log 2>&1 & $(MAKE) test-fast; status=$$?; wait; exit $$status
	@$(MAKE) test-training test-slurm test-cluster

test-fast: lint ## Lint, then the unit and chart tests
	@hack/setup.sh monitoring
	$(BIN)/pytest tests/unit tests/chart

test-training: setup ## Train with no cluster, from the checkout and from a wheel
	$(BIN)/pytest tests/launcher tests/training tests/install

test-slurm: setup ## Train under a real Slurm of two nodes; skipped unless root on Debian or Ubuntu
	hack/slurm.sh --or-skip $(BIN)/pytest tests/slurm

test-cluster: setup ## Test the operator and whole runs on a fresh cluster
	@hack/setup.sh monitoring
	hack/with-cluster.sh $(BIN)/pytest tests/cluster tests/e2e

test-te: ## Build every preset and exchange checkpoints with the real Transformer Engine, with no GPU
	hack/te.sh pytest -W ignore::DeprecationWarning tests/te

test-gpu: setup ## Train on this machine's GPU
	$(BIN)/pytest tests/gpu

lint: setup ## Check style, types, import layers, shell scripts and workflows
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	.tools/bin/shellcheck --rcfile hack/shellcheckrc --check-sourced hack/*.sh .ci/run operator/kubetron/slurm/batch.sh
	.tools/bin/actionlint

format: setup ## Format the Python code, and apply ruff's safe fixes
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: setup ## Write the CRDs, the JSON Schema and the field reference from the schema
	$(BIN)/python -m kubetron.generate

constraints: ## Bring constraints.txt in line with pyproject.toml, keeping the pins that still fit
	@hack/setup.sh tools
	.tools/bin/uv pip compile --quiet pyproject.toml --all-extras --group dev --python-version 3.12 \
		--python-platform linux --no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt

setup: ## Make .venv and .tools
	@hack/setup.sh venv tools
