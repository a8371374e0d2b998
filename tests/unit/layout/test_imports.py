"""The Python package's imports run one way, and never in a circle."""

import ast
import graphlib

from support.server import ROOT

PACKAGE = ROOT / "client/python/gradwire"
# Each may import those before it.
LAYERS = """v1 errors results _programs _transport _tensors _services _torch client _connect _serve
__init__ integrations __main__"""
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions, and those that are only for type checking."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
        elif isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
    return {each for each in MODULES if f"gradwire.{each}" in names}


def rank(module):
    return LAYERS.split().index(module.partition(".")[0])


def test_no_module_imports_a_higher_layer():
    pairs = [(module, used) for module in MODULES for used in imports_of(module)]
    assert len(pairs) > len(MODULES)
    assert [(module, used) for module, used in pairs if rank(used) > rank(module)] == []


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)
