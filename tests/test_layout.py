"""Imports point down the list of packages, and the library needs no tables or plots."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fastfagcn

PACKAGE = Path(fastfagcn.__file__).parent
APPLICATION = ["__main__", "cli", "bench", "doctor", "training", "data"]
LIBRARY = ["loader", "sampling", "distributed", "nn", "rewriting", "ops", "reference", "graph", "kernels"]
BOTTOM = ["checks", "host_memory", "progress", "_compat", "_native", "__version__"]
LAYERS = APPLICATION + LIBRARY + BOTTOM
HEAVY = ["matplotlib", "pandas", "pyarrow"]
# The package's own __init__.py stands above every layer, since it names them all.
FILES = [
    path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py")) if path != Path(fastfagcn.__file__)
]


def layer_of(file):
    return file.parts[0].removesuffix(".py")


def imported_names(file, source):
    """Every dotted name that the file imports anywhere, with the line that does so."""
    package = ".".join(["fastfagcn", *file.parent.parts])
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from ((node.lineno, alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                base = resolve_name("." * level + (module or ""), package)
                yield from ((node.lineno, f"{base}.{alias.name}") for alias in names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(name), *_]
            ):
                yield node.lineno, resolve_name(name, package)


def forbidden_imports(file, source):
    own = layer_of(file)
    allowed = BOTTOM if own in BOTTOM else LAYERS[LAYERS.index(own) :]
    for line, name in imported_names(file, source):
        top, _, rest = name.partition(".")
        points_up = top == "fastfagcn" and rest.partition(".")[0] not in allowed
        if points_up or (top in HEAVY and own not in APPLICATION):
            yield f"{file}:{line} imports {name}"


def test_imports_point_down():
    assert {layer_of(file) for file in FILES} <= set(LAYERS), "give the new package its place in LAYERS"
    sources = {file: (PACKAGE / file).read_text(encoding="utf-8") for file in FILES}
    assert [fault for file, source in sources.items() for fault in forbidden_imports(file, source)] == []


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    from fastfagcn.sampling.loader import NeighborLoader",
        "from ..training import errors",
        "from fastfagcn import data",
        "import fastfagcn as ff",
        "import pyarrow.csv",
        "importlib.import_module('fastfagcn.cli.text')",
    ],
)
def test_every_way_to_import_is_seen(source):
    assert len(list(forbidden_imports(Path("distributed/model.py"), source))) == 1


def test_the_benchmarks_do_not_use_their_name_in_a_checkout():
    """Once installed they are `fastfagcn.bench`, so only relative imports work in both places."""
    folder = Path(__file__).parents[1] / "bench"
    for path in folder.rglob("*.py"):
        names = imported_names(path.relative_to(folder.parent), path.read_text(encoding="utf-8"))
        assert not [f"{path}:{line}" for line, name in names if name.partition(".")[0] == "bench"]


IMPORT_WITHOUT_HEAVY = f"""
import importlib, sys

sys.modules.update(dict.fromkeys({HEAVY}))  # Importing one now fails. PyG tries some, and does without.
for name in sys.argv[1:]:
    importlib.import_module(name)
"""


def test_the_library_imports_without_pandas_pyarrow_and_matplotlib():
    files = [file for file in FILES if layer_of(file) not in APPLICATION]
    names = [".".join(["fastfagcn", *file.with_suffix("").parts]).removesuffix(".__init__") for file in files]
    subprocess.run([sys.executable, "-c", IMPORT_WITHOUT_HEAVY, *names], cwd=PACKAGE.parent, check=True)
