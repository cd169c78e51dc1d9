#!/usr/bin/env bash
# torchtitan in more layouts and formats, and verl's own FSDP engine.
source "$(dirname "$0")/../common.sh"

scripts/check/hosts.sh -m slow -rP --show-capture=stdout

{
  install_requirements requirements-trainers.txt --shared &&
    python -m pip install --quiet datasets msgpack peft requests &&
    install_apart requirements-verl.txt
} || skip "verl's requirements could not be installed"
pytest -m slow tests/slow/hosts/test_verl.py "$@"
