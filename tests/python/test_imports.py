"""The package's modules and folders depend one way."""

import ast
import graphlib
from pathlib import Path

import halfstep

ROOT = Path(halfstep.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
del FILES["halfstep"]  # It lists the public names, from everywhere.
PARTS = ("optim", "distributed", "_torch")


def imports_of(module):
    found = set()
    for node in ast.parse(FILES[module].read_text()).body:
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & FILES.keys()


def folder_of(module):
    """The optimizer's own parts count as the top."""
    folder = FILES[module].relative_to(ROOT).parts[0]
    return "halfstep" if folder.endswith(".py") or folder in PARTS else folder


def test_no_modules_import_each_other():
    sorter = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES})
    order = list(sorter.static_order())
    assert order.index("halfstep.optimizer") < order.index("halfstep.rules")


def test_the_top_imports_no_folder_and_folders_use_each_other_by_public_names():
    crossings = {
        (folder_of(module), used)
        for module in FILES
        for used in imports_of(module)
        if folder_of(used) not in ("halfstep", folder_of(module))
    }
    assert crossings == {("patching", "halfstep.ops")}
