"""Imports run one way, between packages and between modules. Those in functions count."""

import ast
import graphlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ["libacm", "ibacm", "acme"]
# A package, or a module beside the packages, imports only from those before it.
ORDER = {
    "ibacm": """
        privileges config mad fabric base kernel cache sa endpoint_info peers resolve topology
        serve admin daemon service install simulate cli __main__
    """,
    "acme": """
        terminal cli remote control sorting hosts classic subcommands fleet classic_main commands
        doctor report __main__
    """,
}


def modules_in(*folders):
    return {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for folder in folders
        for file in (ROOT / folder).rglob("*.py")
    }


FILES = modules_in(*LAYERS)


def nodes_that_run(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports_of(file, among=FILES):
    package = ".".join(file.parent.relative_to(ROOT).parts)
    names = set()
    for node in nodes_that_run(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            names.update(member if member in among else source for member in members)
    return {name.replace("ib_acme", "acme") for name in names} & among.keys()


def place_of(name):
    layer, _, inner = name.partition(".")
    if layer not in ORDER or not inner:
        return LAYERS.index(layer), -1
    package, order = inner.partition(".")[0], ORDER[layer].split()
    assert package in order, f"give {layer}.{package} a place in ORDER"
    return LAYERS.index(layer), order.index(package)


GRAPH = {name: imports_of(file) for name, file in FILES.items()}


def test_modules_import_each_other_in_no_circle():
    assert {"ibacm.cache.state", "libacm.path"} <= GRAPH["ibacm.cache.cache"]
    graphlib.TopologicalSorter(GRAPH).prepare()  # raises CycleError, which names the modules


def test_packages_import_only_from_earlier_ones():
    pairs = [(name, each) for name in GRAPH for each in GRAPH[name]]
    assert [(name, each) for name, each in pairs if place_of(each) > place_of(name)] == []


def test_no_tier_of_the_tests_is_imported_from_outside_it():
    """What several tiers share is directly under tests/."""
    modules = modules_in("tests")

    def tier(name):
        folder = name.split(".")[:2]
        return folder[-1] if ROOT.joinpath(*folder).is_dir() else "tests"

    pairs = [(name, each) for name in modules for each in imports_of(modules[name], modules)]
    assert ("tests.simulated.world", "tests.simulated.oracle") in pairs
    assert [(name, each) for name, each in pairs if tier(each) not in ("tests", tier(name))] == []
