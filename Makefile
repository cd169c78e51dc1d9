# The logic is in scripts/. Each target installs what it needs into .venv.

# The Python that .venv is made from. Its PyTorch, if it has one, is reused.
PYTHON ?= python3
export PYTHON

.PHONY: help run bench test check format install clean
.NOTPARALLEL:

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-8s %s\n", $$1, $$2 }' Makefile

run: install ## Train a small GPT. ARGS="--dtype fp16" or ARGS="--text FILE"
	@.venv/bin/python examples/train_gpt.py $(ARGS)

bench: install ## Time the step beside PyTorch's. ARGS="--help" lists the options
	@.venv/bin/python -m benchmarks $(ARGS)

test: install ## Run the C++ and Python tests. ONLY="python" picks from scripts/test/
	@scripts/run_suite.sh test $(ONLY)

check: install ## Run linters, sanitizers, qemu and installs. ONLY="mypy" picks from scripts/check/
	@scripts/run_suite.sh check $(ONLY)

format: ## Format the C++ and Python code in place
	@scripts/create_venv.sh
	@scripts/format.sh

install: ## Build halfstep and install it into .venv, if its sources changed
	@scripts/create_venv.sh
	@scripts/install_package.sh

clean: ## Remove build outputs and caches, but keep .venv
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benchmarks examples python tests -name __pycache__ -prune -exec rm -rf {} +
