#!/usr/bin/env bash
# `make wheel` gives one wheel that installs and trains on two versions of Python.
source "$(dirname "$0")/../common.sh"
source scripts/conda_forge.sh

scripts/wheel.sh

version=3.14
[[ "$(python --version)" != "Python $version."* ]] || version=3.13
other="$PWD/build/wheel/python"
from_conda_forge "$other" "python=$version" pip
echo "Installing from PyPI: torch for Python $version, a large download, made once"
"$other/bin/python" -m pip install --quiet --no-compile torch -r requirements-dev.txt ||
  skip "torch could not be installed for Python $version"

pytest --capture=no tests/slow/install/test_wheel.py
