#!/usr/bin/env bash
# Checkpoints on a real S3 server, on the loopback interface, across a kill.
source "$(dirname "$0")/../common.sh"

# PyTorch depends on fsspec too, and a shared one will do.
install_requirements requirements-stores.txt --shared ||
  skip "requirements-stores.txt could not be installed"
pytest tests/slow/stores "$@"
