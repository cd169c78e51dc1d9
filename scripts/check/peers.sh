#!/usr/bin/env bash
# Runs that DeepSpeed, Megatron and InternEvo have saved go on in halfstep as they do in the peers,
# and their optimizers step alike patched and unpatched.
# With `--record=tests/data/peers`, it also writes the fixtures of tests/python/convert/test_convert.py.
source "$(dirname "$0")/../common.sh"

need_peers
# InternEvo's dependencies need CUDA to build, and its wheel has a top-level package `tests`.
version=0.5.2
internevo="$VENV/internevo-$version"
[[ -d "$internevo/internlm" ]] ||
  python -m pip install --quiet --no-deps --target "$internevo" "internevo==$version" ||
  skip "InternEvo could not be installed"
PYTHONPATH="$internevo${PYTHONPATH:+:$PYTHONPATH}" pytest tests/slow/peers \
  --ignore tests/slow/peers/test_benchmark_peer.py "$@"
