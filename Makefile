# Every target does its own set-up. docs/development.md describes them.

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

# Or each of the many Python processes that the tests start would compile its imports for itself.
unexport PYTHONDONTWRITEBYTECODE

MAKEFLAGS += --no-print-directory
# For targets that run at once. Each prints its output in one piece, when it ends.
TOGETHER := --jobs --output-sync=target
# For what never waits, so that it delays neither the images' build nor a test that has a deadline.
YIELD := nice -n 5
CLUSTER_TESTS := --timeout 1800 tests/e2e tests/cluster
.PHONY: help demo demo-down test before-clusters test-fast test-launcher test-training test-slurm test-cluster \
	test-cluster-shared test-cluster-exclusive test-long test-te test-gpu rehearse lint format generate constraints setup \
	monitoring store images

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-23s %s\n", $$1, $$2}' Makefile

demo: setup ## Start a cluster and train a small Llama on two nodes
	@hack/demo.sh

demo-down: ## Remove the demo's cluster, with its checkpoints
	@KUBETRON_CLUSTER=demo hack/cluster.sh down

test: ## Run every check, and every test but test-long, test-te and test-gpu
	@echo '==> tiers run side by side, and each prints its output when it ends'
	@$(MAKE) $(TOGETHER) before-clusters
	@$(MAKE) test-cluster

# Ranks wait for each other at every collective, so beside busy clusters they run many times slower.
before-clusters: images test-training test-slurm
ifeq ($(MAKECMDGOALS),before-clusters)
test-training: test-fast
endif

test-fast: lint monitoring store ## Lint, then the unit and chart tests
	$(YIELD) $(BIN)/pytest tests/unit tests/chart

test-launcher: setup store ## Test the launcher, with real processes that do not train
	$(BIN)/pytest tests/launcher

test-training: test-launcher ## The launcher, then training with no cluster, from the checkout and from a wheel
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/install tests/stored tests/training tests/rehearsal

test-slurm: setup store ## Train under a real Slurm of two nodes; skipped unless root on Debian or Ubuntu
	hack/slurm.sh --or-skip $(BIN)/pytest tests/slurm

test-cluster: ## Test the operator and whole runs, on two fresh clusters at once
	@$(MAKE) $(TOGETHER) test-cluster-exclusive test-cluster-shared

test-cluster-shared: images setup monitoring store ## Run the cluster tests that can run side by side
	hack/with-cluster.sh $(BIN)/pytest -n 4 --dist loadgroup -m 'not exclusive and not long' $(CLUSTER_TESTS)

test-cluster-exclusive: images setup store ## Run the other cluster tests, one at a time
	hack/with-cluster.sh --nodes 3 $(BIN)/pytest -m 'exclusive and not long' $(CLUSTER_TESTS)

test-long: setup monitoring store ## Run the proofs that take minutes each
	$(BIN)/pytest -m long tests/install tests/stored tests/training tests/rehearsal
	hack/with-cluster.sh $(BIN)/pytest -m long $(CLUSTER_TESTS)

test-te: ## Rehearse every preset and exchange checkpoints with the real Transformer Engine, with no GPU
	hack/te.sh pytest -W ignore::DeprecationWarning tests/te

rehearse: setup ## Rehearse every preset at full size, with no GPU; ONLY=deepseek_v3-fp8 selects
	$(BIN)/pytest -m long -k '$(ONLY)' --quiet --capture=no tests/rehearsal
	hack/te.sh pytest -W ignore::DeprecationWarning -k '$(ONLY)' --quiet --capture=no tests/te/test_presets.py

test-gpu: setup ## Test parity, faults and memory on this machine's one GPU; PARTS='dense faults' selects
	$(BIN)/python -m tests.gpu $(PARTS)

lint: setup ## Check style, types, import layers, shell scripts, workflows and Dockerfiles
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(YIELD) $(BIN)/mypy
	$(BIN)/lint-imports
	.tools/bin/shellcheck --rcfile hack/shellcheckrc --check-sourced hack/*.sh .ci/run operator/kubetron/*/*.sh
	.tools/bin/actionlint
	$(BIN)/hadolint operator/Dockerfile trainer_image/Dockerfile hack/images/*.Dockerfile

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

monitoring:
	@hack/setup.sh monitoring

store:
	@hack/setup.sh store

images:
	@hack/cluster.sh images
