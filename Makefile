# The logic is in scripts/. Each target but gpu-check installs what it needs into .venv.

# The Python that .venv is made from. Its PyTorch, if it has one, is reused.
PYTHON ?= python3
export PYTHON

.PHONY: help run bench bench-zero bench-patch bench-checkpoint bench-checkpoint-scale test check release-check gpu-stage gpu-check wheel docs format install clean
.NOTPARALLEL:

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-22s %s\n", $$1, $$2 }' Makefile

run: install ## Train a small GPT and draw the run. ARGS="--dtype fp16" or ARGS="--text FILE"
	@.venv/bin/python examples/train_gpt.py $(ARGS)

bench: install ## Time the step beside PyTorch's. ARGS="--help" lists the options
	@scripts/bench.sh $(ARGS)

bench-zero: install ## Time ZeRO beside DeepSpeed's and PyTorch's. ARGS="--help" lists the options
	@scripts/bench_zero.sh $(ARGS)

bench-patch: install ## Time DeepSpeed's and Megatron's steps, patched and not. ARGS="--help" lists the options
	@scripts/bench_patch.sh $(ARGS)

bench-checkpoint: install ## Time saving and loading beside PyTorch's. ARGS="--folder DIR" picks the disk
	@.venv/bin/python -m benchmarks.checkpoint $(ARGS)

bench-checkpoint-scale: ## Work out what a checkpoint costs each of 16,384 ranks, with ranks as threads
	@scripts/create_venv.sh
	@scripts/bench_checkpoint_scale.sh $(ARGS)

test: install ## Run the C++ and Python tests. ONLY="python" picks from scripts/test/
	@scripts/run_suite.sh test $(ONLY)

check: install ## Run linters, fuzzers, nvcc, installs and the manual's build. ONLY="mypy" picks from scripts/check/
	@scripts/run_suite.sh check $(ONLY)

release-check: install ## Run what is too slow for CI: sanitizers, mutations, other processors, long runs, the oldest PyTorch, more installs, the wheel and the released manual's examples. ONLY="threads" picks from scripts/release-check/
	@scripts/run_suite.sh release-check $(ONLY)

gpu-stage: ## Fetch into build/gpu-stage what gpu-check needs on a machine with no network
	@scripts/create_venv.sh
	@scripts/gpu_stage.sh

gpu-check: ## Build, time and test on this machine's GPU, without .venv. ARGS="--help" lists the parts and options
	@scripts/gpu_check.sh $(ARGS)

wheel: ## Build into dist/ one manylinux wheel for Python 3.10 and later, with CUDA. Needs micromamba
	@scripts/create_venv.sh
	@scripts/wheel.sh

docs: ## Regenerate docs/reference/python.md and build the manual, with search, into build/site
	@scripts/create_venv.sh
	@scripts/docs.sh

format: ## Format the C++ and Python code in place
	@scripts/create_venv.sh
	@scripts/format.sh

install: ## Build halfstep and install it into .venv, if its sources changed
	@scripts/create_venv.sh
	@scripts/install_package.sh

clean: ## Remove build outputs and caches, but keep .venv
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benchmarks examples python tests -name __pycache__ -prune -exec rm -rf {} +
