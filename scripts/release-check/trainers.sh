#!/usr/bin/env bash
# The trainers' slow tests, and `trl sft` on DistilGPT2, which comes from the Hugging Face Hub.
source "$(dirname "$0")/../common.sh"

install_requirements requirements-trainers.txt --shared ||
  skip "requirements-trainers.txt could not be installed"
export OMP_WAIT_POLICY=passive HF_HUB_DISABLE_TELEMETRY=1
pytest --numprocesses "$JOBS" --dist worksteal -m slow -rP --show-capture=stdout tests/slow/trainers

# With torch's emulation of bf16 products, a step of DistilGPT2 takes half a minute.
if python -c 'import sys, benchmarks.float32_products as p; sys.exit(not p.emulates_bf16("cpu"))'; then
  site="$(mktemp -d)"
  trap 'rm -rf "$site"' EXIT
  cat >"$site/sitecustomize.py" <<'PYTHON'
from benchmarks.float32_products import float32_products
(kept := float32_products()).__enter__()
PYTHON
  export PYTHONPATH="$site:$PWD${PYTHONPATH:+:$PYTHONPATH}"
fi
python examples/finetune_trl.py
python examples/finetune_trl.py --lora
