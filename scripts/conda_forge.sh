# shellcheck shell=bash
# Sourced after common.sh.

# from_conda_forge FOLDER ARGUMENTS...: has that environment afterwards, or skips the calling script.
from_conda_forge() {
  local prefix="$1"
  shift
  [[ ! -f "$prefix/installed.txt" || "$(<"$prefix/installed.txt")" != "$*" ]] || return 0
  command -v micromamba >/dev/null ||
    skip "micromamba is missing. Put it on PATH, to fetch these from conda-forge: $*"
  echo "Installing from conda-forge: $*"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/installed.txt"
}
