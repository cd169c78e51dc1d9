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


def imports_of(module):
    found = set()
    for node in ast.parse(FILES[module].read_text()).body:
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & FILES.keys()


def test_no_modules_import_each_other():
    sorter = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES})
    order = list(sorter.static_order())
    assert order.index("halfstep.optim.optimizer") < order.index("halfstep.optim.rules")
