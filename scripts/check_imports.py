"""check_imports.py PART...: each part of the package imports only the parts named before it."""

import ast
import graphlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path("python")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "halfstep").rglob("*.py")
    if path != ROOT / "halfstep" / "__init__.py"  # It lists the public names, from everywhere.
}


def imports(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def faults(parts: list[str]) -> Iterator[str]:
    graph = {}
    for module, path in FILES.items():
        tree, part = ast.parse(path.read_text()), module.split(".")[1]
        if part not in parts:
            yield f"{path} is in no part"
            continue
        allowed = {"_native", *parts[: parts.index(part) + 1]}
        for name in imports(ast.walk(tree)):
            package, used, *_ = (*name.split("."), "")
            if package == "halfstep" and used not in allowed:
                yield f"{path} imports {name}"
        names = set(imports(tree.body))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & FILES.keys()
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"These modules import each other: {error.args[1]}"


sys.exit("\n".join(faults(sys.argv[1:])) or None)
