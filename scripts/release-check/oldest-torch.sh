#!/usr/bin/env bash
# The Python tests on the oldest PyTorch that pyproject.toml allows, with the build that is in .venv.
# Arguments go to pytest in place of tests/python.
source "$(dirname "$0")/../common.sh"

version="$(sed -n 's/^dependencies = .*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)"
[[ -n "$version" ]] || die "pyproject.toml names no oldest torch"
# An environment of its own, so that nothing that was built for the newer PyTorch can be imported.
old="$PWD/build/torch-$version"
[[ -x "$old/bin/pip" ]] || python -m venv "$old"
echo "Installing from PyPI: torch $version, a large download, made once"
"$old/bin/python" -m pip install --quiet "torch==$version" -r requirements-dev.txt ||
  skip "torch $version could not be installed for this Python"

package="$(python -c 'import importlib.util as u; print(u.find_spec("halfstep").submodule_search_locations[0])')"
site="$("$old/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
ln -sfn "$package" "$site/halfstep"
ln -sfn "$VENV/bin/halfstep" "$old/bin/halfstep"

export PATH="$old/bin:$PATH"
python -c 'import torch; print("torch", torch.__version__)'
OMP_WAIT_POLICY=passive python -m pytest --numprocesses "$JOBS" --dist worksteal "${@:-tests/python}"
