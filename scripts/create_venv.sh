#!/usr/bin/env bash
# Makes .venv, with the build tools and the base Python's PyTorch, if any. Does nothing twice.
source "$(dirname "$0")/common.sh"

base_python() {
  PATH="$OUTER_PATH" "${PYTHON:-python3}" "$@"
}

create_venv() {
  base_python -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "halfstep needs Python 3.10 or later. Name one with: make PYTHON=/path/to/python"
  # Debian ships the venv module's installer apart from Python.
  base_python -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ||
    die "this Python cannot make a virtual environment (Debian package python3-venv)"
  echo "Creating .venv"
  base_python -m venv --clear "$VENV"
}

has_python_headers() {
  [[ -f "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]]
}

# Prints the folder that holds torch for the given Python, without the cost of importing it.
torch_location() {
  "$1" -c '
import importlib.util, pathlib
spec = importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).parents[1] if spec and spec.origin else "")'
}

# Unlike --system-site-packages, a .pth file also works when the base is a virtual environment.
share_packages() {
  python - "$1" <<'PYTHON'
import pathlib, sys, sysconfig
hidden = "'HALFSTEP_HIDE_SHARED_PACKAGES' in os.environ"
line = f"import os, site; {hidden} or site.addsitedir({sys.argv[1]!r})\n"
pathlib.Path(sysconfig.get_path("purelib"), "shared-packages.pth").write_text(line)
PYTHON
}

share_torch() {
  local location
  location="$(torch_location base_python)"
  [[ -n "$location" ]] || return 0
  echo "Reusing the PyTorch in $location"
  share_packages "$location"
}

[[ -x "$VENV/bin/python" && -x "$VENV/bin/pip" ]] || create_venv
has_python_headers || apt_install python3-dev ||
  die "Python's C headers are missing (Debian package python3-dev)"
command -v ccache >/dev/null || apt_install ccache || true # It only saves time.
install_requirements requirements-dev.txt
[[ -n "$(torch_location python)" ]] || share_torch
