# Paths here are relative, so the checkout may be anywhere. docs/development.md describes the targets.
.DEFAULT_GOAL := help
.NOTPARALLEL:

BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Without .pyc files every start of the engine takes 20 s longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo cluster-demo demo-model test test-all lint test-unit test-local test-engine test-pipeline \
	test-control-plane test-cluster test-gpu test-faults test-benchmarks test-trainers bench generate cluster-up \
	cluster-down image clear-cache .venv

help: ## List the targets
	@awk -F ':.*## ' '/^[.a-z-]+:.*## / { printf "  %-20s %s\n", $$1, $$2 }' Makefile

# The trainer shares its cores with the engine, so its idle threads should not spin for long.
demo: .venv/.installed-for-demo ## Train a small model against a fleet on this machine; it needs no root
	@GOMP_SPINCOUNT=10000 $(BIN)/python docs/examples/grpo.py

cluster-demo: demo-model ## Do the same against vLLM in a local Kubernetes cluster
	@hack/cluster/with hack/cluster/demo

# The cluster has no route out, so the model is fetched before it starts.
demo-model: .venv
	@hack/preflight cluster
	@$(BIN)/python hack/cluster/fetch_model.py $(DEMO_MODEL) build/cluster/weights/models

test: lint test-unit ## Run lint and the unit tests; they need no cluster and no root

test-all: test ## Run lint and every test tier, and list the slowest tests
	@hack/test-tiers

lint: .venv ## Check style, types, import layers and shell scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	hack/lint-scripts

test-unit: .venv ## Run the unit tests; every tier passes ARGS to pytest
	$(BIN)/pytest tests/unit --numprocesses=2 $(ARGS)

# The next ones build first, so that progress shows and the build counts against no test's timeout.
test-local: .venv ## Test local fleets on both engines; it needs no root
	@hack/preflight local && hack/engine >/dev/null
	$(BIN)/pytest tests/local $(ARGS)

test-engine: .venv ## Test against real vLLM on the CPU
	@hack/preflight engine && hack/engine >/dev/null && hack/tools seaweedfs >/dev/null
	$(BIN)/pytest tests/engine $(ARGS)

test-pipeline: .venv ## Test with real Ray, TransferQueue, TorchRL, verl and vLLM
	@hack/preflight pipeline && hack/engine >/dev/null && hack/packages/verl >/dev/null
	hack/sealed $(BIN)/pytest tests/pipeline $(ARGS)

test-control-plane: .venv ## Test against a real API server
	@hack/preflight control-plane && hack/tools >/dev/null && hack/tools seaweedfs >/dev/null
	@hack/tools monitoring >/dev/null && hack/promtool >/dev/null && hack/packages/sharding >/dev/null
	$(BIN)/pytest tests/control_plane --numprocesses=3 --dist=worksteal $(ARGS)

test-faults: .venv ## Check the promises in a few simulated histories
	$(BIN)/pytest tests/faults $(ARGS)

test-benchmarks: .venv ## Run each benchmark at a tiny size, to see that it still writes its figures
	@hack/preflight benchmarks && hack/engine >/dev/null && hack/tools >/dev/null && hack/tools seaweedfs >/dev/null
	$(BIN)/pytest tests/benchmarks $(ARGS)

test-cluster: demo-model ## Test in the local cluster, which is started and removed unless it is up
	@hack/cluster/registry >/dev/null
	hack/cluster/with hack/cluster/with-previous build/cluster/run pytest tests/cluster $(ARGS)

test-trainers: .venv ## Test with the real clients of TRL, SkyRL, vLLM and the OpenAI SDK
	@hack/preflight trainers && hack/engine >/dev/null && hack/tools >/dev/null && hack/trainers >/dev/null
	$(BIN)/pytest tests/trainers $(ARGS)

test-gpu: .venv ## Test the write path on a CUDA device; it needs no vLLM
	@hack/preflight gpu
	$(BIN)/python -m pytest tests/gpu $(ARGS)

bench: .venv ## Run the benchmarks, or ONLY=name; each writes build/bench/NAME.json
	$(BIN)/python -m tests.benchmarks $(ONLY)

generate: .venv ## Write the CRDs, their admission policies and docs/reference/resources.md from the pydantic models
	$(BIN)/python -m rollout_fleet.api.crd .

cluster-up: .venv ## Start the local cluster (NODES=2), or update its image and chart
	@hack/cluster/up

cluster-down: ## Remove the local cluster
	@hack/cluster/down

image: ## Build the fleet image for your registry: make image IMAGE=REPOSITORY:TAG
	@hack/image "$(IMAGE)"

clear-cache: ## Remove the cached tools, engine and images
	@hack/clear-cache

.venv: .venv/.installed ## Install the project and its development tools

.venv/.installed: pyproject.toml images/engine-cpu/versions.sh
	@hack/venv dev
	@touch $@ .venv/.installed-for-demo

.venv/.installed-for-demo: pyproject.toml images/engine-cpu/versions.sh
	@hack/venv transformers
	@touch $@
