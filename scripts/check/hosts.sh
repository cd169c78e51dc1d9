#!/usr/bin/env bash
# torchtitan and timm build, clip, schedule and save halfstep's optimizers as they do torch's.
source "$(dirname "$0")/../common.sh"

install_apart requirements-hosts.txt || skip "requirements-hosts.txt could not be installed"
# Each torchvision is built for one torch, and pip must not replace that.
python -m pip install --quiet torchvision huggingface_hub pyyaml safetensors \
  "torch==$(python -c 'import importlib.metadata as m; print(m.version("torch"))')" ||
  skip "timm's dependencies could not be installed"
pytest tests/slow/hosts/test_{timm,torchtitan}.py tests/python/test_docs.py \
  -k "timm or torchtitan or frameworks.md" "$@"
