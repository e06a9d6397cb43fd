"""Each part of the package imports only from those above it."""

import ast
import importlib.util
import sys

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "src" / "fe_tuner"
TOP = "the top-level modules"
ORDER = [
    "errors",
    "arguments",
    "ops",
    "forms",
    "search",
    "cache",
    "workload",
    "gpu",
    "workers",
    TOP,
    "batch",
    "pytorch",
    "report",
    "cli",
    "__main__",
]
HEAVY = {"typer", "rich", "pydantic", "yaml", "numpy", "cupy", "cudnn", "torch"}


def part(module):
    name = [*module.split("."), ""][1]
    return name if name in ORDER else TOP


def imports(node, package, scope=()):
    """Every dotted name that is imported, however lazily, with the class and function round it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, scope) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{base}.{alias.name}", scope) for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        if node.args and isinstance(node.args[0], ast.Constant):
            yield importlib.util.resolve_name(node.args[0].value, package), scope
    elif isinstance(node, ast.ClassDef | ast.FunctionDef):
        scope = (*scope, node.name)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package, scope)


def faults(module, source):
    for name, scope in imports(ast.parse(source), module.rpartition(".")[0]):
        library = name.split(".")[0]
        if library == "fe_tuner":
            lowering = (module, scope) == ("fe_tuner.ops.graph", ("Graph", "to_cudnn"))
            excepted = lowering and name.startswith("fe_tuner.gpu.loader")
            if ORDER.index(part(name)) > ORDER.index(part(module)) and not excepted:
                yield f"{module} imports {name}, which is below it"
        elif library in ("cudnn", "cupy", "cupyx", "cupy_backends") and part(module) != "gpu":
            yield f"{module} imports {name}, which only gpu may"
        elif library == "torch" and part(module) != "pytorch":
            yield f"{module} imports {name}, which only pytorch may"
        elif part(module) == "cache" and library not in sys.stdlib_module_names:
            yield f"{module} imports {name}, which is not in the standard library"


def modules():
    return {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def test_every_import_keeps_to_the_layers():
    sources = {module: path.read_text() for module, path in modules().items()}
    assert "fe_tuner.gpu.loader" in sources
    assert [fault for module, source in sources.items() for fault in faults(module, source)] == []


def test_every_folder_has_a_place_in_the_order():
    assert {module.split(".")[1] for module in modules() if module.count(".") > 1} <= set(ORDER)


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("fe_tuner.ops.conv.graph", "from ...search import race", "below it"),
        ("fe_tuner.gpu.__init__", "from .. import workers", "below it"),
        ("fe_tuner.workers.pool", "import fe_tuner.api", "below it"),
        ("fe_tuner.api", "def f():\n from .cli import main", "below it"),
        ("fe_tuner.ops.graph", "def other():\n from ..gpu.loader import frontend", "below it"),
        ("fe_tuner.plan", "importlib.import_module('cupy')", "only gpu may"),
        ("fe_tuner.ops.graph", "from cudnn import pygraph", "only gpu may"),
        ("fe_tuner.gpu.arrays", "import torch", "only pytorch may"),
        ("fe_tuner.cache.store", "import yaml", "not in the standard library"),
    ],
)
def test_a_planted_import_is_caught(module, source, fault):
    (found,) = faults(module, source)
    assert fault in found


def imported_by(code):
    """The top-level modules that the code adds to a new process."""
    return set(
        run_python(
            f"before = set(sys.modules)\n{code}\nprint(*(name.split('.')[0] for name in set(sys.modules) - before))"
        ).split()
    )


@pytest.mark.parametrize("code", ["import fe_tuner", "import fe_tuner; fe_tuner.load"])
def test_importing_the_package_is_light(code):
    imported = imported_by(code)
    assert "fe_tuner" in imported
    assert imported & HEAVY == set()


def test_the_cache_needs_only_the_standard_library_even_through_other_parts():
    names = [module.removesuffix(".__init__") for module in modules() if part(module) == "cache"]
    imported = imported_by(f"import {', '.join(names)}") - sys.stdlib_module_names
    assert {name for name in imported if not name.startswith("_sysconfigdata")} == {"fe_tuner"}
