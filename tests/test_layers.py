"""Each part of the package imports only from those above it, and no files import each other."""

import ast
import graphlib
import importlib.util
import re
import sys

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "src" / "fe_tuner"
ORDER = [
    "errors",
    "arguments",
    "files",
    "hardware",
    "gpu.system",
    "fusion",
    "kernels",
    "ops",
    "program",
    "search",
    "candidates",
    "cache",
    "workload",
    "gpu.runtime",
    "gpu.measure",
    "gpu",
    "workers",
    "plans",
    "api",
    "__init__",
    "batch",
    "pytorch",
    "report",
    "cli",
    "__main__",
]
HEAVY = {"typer", "rich", "pydantic", "yaml", "numpy", "cupy", "cudnn", "torch", "triton"}


def part(module):
    names = module.split(".")[1:] or ["__init__"]
    return next(name for name in (".".join(names[:2]), names[0]) if name in ORDER)


def modules():
    return {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def file_of(name, known):
    """The module that defines a dotted name."""
    return next((module for module in (name, f"{name}.__init__") if module in known), None) or file_of(
        name.rpartition(".")[0], known
    )


def imports(module, source):
    """Every dotted name that is imported, however lazily, and for type checking too."""
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))
            yield from (importlib.util.resolve_name(name, package) for name in names)


def faults(module, source):
    known = modules()
    for name in imports(module, source):
        library = name.split(".")[0]
        if library == "fe_tuner" and ORDER.index(part(file_of(name, known))) > ORDER.index(part(module)):
            yield f"{module} imports {name}, which is below it"
        elif library in ("cudnn", "cupy", "cupyx", "cupy_backends", "cuda") and not part(module).startswith("gpu"):
            yield f"{module} imports {name}, which only gpu may"
        elif library == "torch" and part(module) != "pytorch":
            yield f"{module} imports {name}, which only pytorch may"
        elif part(module) == "cache" and library not in {"fe_tuner", *sys.stdlib_module_names}:
            yield f"{module} imports {name}, which is not in the standard library"


def sort_by_imports(sources):
    """Raises CycleError, which names the files of a cycle."""
    needs = {
        module: {file_of(name, sources) for name in imports(module, source) if name.startswith("fe_tuner")}
        for module, source in sources.items()
    }
    return list(graphlib.TopologicalSorter(needs).static_order())


def test_no_files_import_each_other_even_lazily():
    order = sort_by_imports({module: path.read_text() for module, path in modules().items()})
    assert order.index("fe_tuner.ops.graph") < order.index("fe_tuner.api")


@pytest.mark.parametrize(
    "planted", ["def f():\n from .conv import graph", "if TYPE_CHECKING:\n from .sampling import Memory"]
)
def test_a_planted_cycle_is_caught(planted):
    sources = {module: path.read_text() for module, path in modules().items()}
    sources["fe_tuner.ops.graph"] += planted
    with pytest.raises(graphlib.CycleError, match="fe_tuner.ops.graph"):
        sort_by_imports(sources)


def test_every_import_keeps_to_the_layers():
    sources = {module: path.read_text() for module, path in modules().items()}
    assert "fe_tuner.gpu.system.loader" in sources
    assert [fault for module, source in sources.items() for fault in faults(module, source)] == []


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("fe_tuner.ops.conv.graph", "from ...search import race", "below it"),
        ("fe_tuner.gpu.__init__", "from .. import workers", "below it"),
        ("fe_tuner.search.deep", "from ..candidates import knobs", "below it"),
        ("fe_tuner.workers.pool", "import fe_tuner.api", "below it"),
        ("fe_tuner.api", "def f():\n from .cli import main", "below it"),
        ("fe_tuner.ops.graph", "def other():\n from ..gpu.runtime import planner", "below it"),
        ("fe_tuner.plans.plan", "importlib.import_module('cupy')", "only gpu may"),
        ("fe_tuner.ops.graph", "from cudnn import pygraph", "only gpu may"),
        ("fe_tuner.gpu.runtime.arrays", "import torch", "only pytorch may"),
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


def test_the_folders_of_pytorch_import_only_from_those_before_them():
    order, known = ["", "eager", "record", "compile", "api", "benchmarking"], modules()

    def place(module):
        names = module.split(".")
        return order.index(names[2] if len(names) > 3 else "")

    pairs = {
        (module, file_of(name, known))
        for module, path in known.items()
        if part(module) == "pytorch" and module != "fe_tuner.pytorch.__init__"
        for name in imports(module, path.read_text())
        if name.startswith("fe_tuner.pytorch")
    }
    assert pairs and [(module, used) for module, used in pairs if place(used) > place(module)] == []


def test_pytorchs_private_names_are_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    assert private.search("torch._C") and private.search("from torch import _C")
    assert [name for name, path in modules().items() if private.search(path.read_text())] == []
