#!/usr/bin/env bash
# Hugging Face's Trainer, Accelerate and Lightning train, skip and resume as a loop by hand does.
source "$(dirname "$0")/../common.sh"

# They depend on PyTorch, and a shared one will do.
install_requirements requirements-trainers.txt --shared ||
  skip "requirements-trainers.txt could not be installed"
pytest --numprocesses "$JOBS" --dist worksteal tests/slow/trainers "$@"
pytest tests/python/test_docs.py -k trainers.md
