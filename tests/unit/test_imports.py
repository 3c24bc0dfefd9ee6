"""Imports run from `acme` to `ibacm` to `libacm`, and in no circle. Those in functions count."""

import ast
import graphlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ["libacm", "ibacm", "acme"]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for layer in LAYERS
    for file in (ROOT / layer).rglob("*.py")
}


def nodes_that_run(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports_of(file):
    package = ".".join(file.parent.relative_to(ROOT).parts)
    names = set()
    for node in nodes_that_run(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            names.update(member if member in FILES else source for member in members)
    return {name.replace("ib_acme", "acme") for name in names} & FILES.keys()


def test_imports_run_one_way():
    graph = {name: imports_of(file) for name, file in FILES.items()}
    assert {"ibacm.cache.state", "libacm.path"} <= graph["ibacm.cache.cache"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules

    def layer(name):
        return LAYERS.index(name.partition(".")[0])

    upward = [(name, each) for name in graph for each in graph[name] if layer(each) > layer(name)]
    assert upward == []
