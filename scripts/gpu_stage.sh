#!/usr/bin/env bash
# Puts what `make gpu-check` needs, and a GPU machine with no network may lack, in build/gpu-stage.
source "$(dirname "$0")/common.sh"

stage=build/gpu-stage
[[ -d /usr/src/googletest ]] || apt_install libgtest-dev ||
  die "GoogleTest's sources are missing (Debian package libgtest-dev)"

rm -rf "$stage"
mkdir -p "$stage/googletest/googletest"
cp -r /usr/src/googletest/googletest/{include,src} "$stage/googletest/googletest"
# Pure Python only, since that machine may have another version of it.
python -m pip install --quiet --no-compile --no-deps --target "$stage/python" \
  --only-binary :all: --platform any --python-version 3.10 \
  'hypothesis>=6.100' attrs exceptiongroup sortedcontainers pytest-timeout tqdm \
  'nanobind>=2.9' "$(grep nlohmann-json requirements-dev.txt)"
# Its one build serves every Python.
python -m pip install --quiet --no-compile --no-deps --target "$stage/python" safetensors
echo "Staged $(du -sh "$stage" | cut -f1) in $stage. Take that folder along with the sources."
