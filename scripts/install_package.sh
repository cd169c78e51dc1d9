#!/usr/bin/env bash
# Builds halfstep and installs it into .venv, if its sources changed since the last time.
source "$(dirname "$0")/common.sh"

# Contents rather than dates, so that a deleted file counts as a change and a touched one does not.
sources_digest() {
  find CMakeLists.txt pyproject.toml cli cmake include src python -type f -not -name '*.py[ci]' -print0 |
    sort -z | xargs -0 sha256sum | sha256sum
}

is_installed() {
  python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"
}

stamp="$VENV/installed-sources"
digest="$(sources_digest)"
if [[ -f "$stamp" && "$(<"$stamp")" == "$digest" ]] && is_installed halfstep && is_installed torch; then
  exit 0
fi

echo "Building halfstep"
options=(--quiet --no-build-isolation -Cbuild-dir=build/python)
if ! is_installed torch; then
  # The build does not need it, and so goes on meanwhile.
  echo "Installing PyTorch from PyPI: a large download, made once"
  python -m pip wheel "${options[@]}" --no-deps --wheel-dir build/python/wheel . &
  status=0
  python -m pip install torch || status=$?
  wait $!
  ((status == 0)) || die "PyTorch could not be installed"
fi
python -m pip install "${options[@]}" .
echo "$digest" >"$stamp"
