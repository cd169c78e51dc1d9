"""Runs when any Python under `python -m halfstep.run` starts, also one that lacks halfstep."""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_hooks() -> None:
    from importlib.machinery import SourceFileLoader

    # By its path, since an import of the package would bring torch into every process.
    path = os.path.join(_HERE, os.pardir, os.pardir, "integrations", "_import_hooks.py")
    hooks = type(sys)("_halfstep_import_hooks")
    SourceFileLoader(hooks.__name__, os.path.normpath(path)).exec_module(hooks)
    hooks.install()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this  # The import that is under way looks it up.


try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _install_hooks()
finally:
    _run_the_hidden_sitecustomize()
