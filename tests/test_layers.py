"""Holds the source to the "May use" column of docs/internals/architecture.md, which it reads."""

import ast
import importlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC = "the public API"
PUBLIC_PACKAGES = ("stepwire", "stepwire.wire", "stepwire.coordinator", "stepwire.transports")
# Each comes with an extra, so only these folders may need it.
EXTRAS = {
    "torch": "torch",
    "torchrec": "torch",
    "keras": "keras",
    "tensorflow": "keras",
    "pyspark": "spark",
    "pyarrow": "formats spark",
    "pandas": "spark",
    "grpc": "grpc",
    "pytest": "testing",
}
SUFFIXES = (".py", ".pyi", ".pyx", ".pxd", ".h", ".hpp", ".cpp")
ROW = re.compile(r"^\| `([\w/]+)/` \|.*\| ([^|]+) \|$", re.MULTILINE)
CYTHON_IMPORT = re.compile(r"^ *((?:from [\w.]+ )?c?import (?:\([^)]*\)|.+))", re.MULTILINE)
INCLUDE = re.compile(r'(?:cdef extern from "<?|# *include *["<])([^">]+)')

MAY_USE = {
    ROOT / folder: set(cell.split(", ")) - {"nothing"}
    for folder, cell in ROW.findall((ROOT / "docs/internals/architecture.md").read_text())
}
SOURCES = sorted(
    {path for folder in MAY_USE for path in folder.rglob("*") if path.suffix in SUFFIXES}
)


def folder_of(path):
    return next((each for each in (path, *path.parents) if each in MAY_USE), None)


def path_of(module):
    top, *rest = module.split(".")
    is_mapped = top == "stepwire" and rest and ROOT / rest[0] in MAY_USE
    return ROOT.joinpath(
        *([] if is_mapped else ["src", top] if top == "stepwire" else [top]), *rest
    )


def imports(path, text):
    """Each as a module, and a name from it or None."""
    if path.suffix in (".pyx", ".pxd"):
        text = "\n".join(CYTHON_IMPORT.findall(text)).replace("cimport", "import")
    elif path.suffix not in (".py", ".pyi"):
        return
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import():
                yield from ((alias.name, None) for alias in node.names)
            case ast.ImportFrom():
                module = "." * node.level + (node.module or "")
                yield from ((module, alias.name) for alias in node.names)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(module)]):
                yield module, None


def is_public(module, name):
    return module in PUBLIC_PACKAGES and name in (None, *importlib.import_module(module).__all__)


def private_members(folder):
    text = "".join(path.read_text() for path in SOURCES if folder_of(path) == folder)
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", text))


MEMBERS = {folder.name: private_members(folder) for folder in MAY_USE}


def breaches(path, text):
    home = folder_of(path)
    allowed = {home.name, *MAY_USE[home]}
    for module, name in imports(path, text):
        top, whole = module.partition(".")[0], f"{module}.{name}" if name else module
        if not top or home.name not in EXTRAS.get(top, home.name).split():
            yield whole
        elif top in ("stepwire", "csrc", "tests", "perf", "examples"):
            used = folder_of(path_of(whole))
            if not (used and used.name in allowed) and not (
                PUBLIC in allowed and is_public(module, name)
            ):
                yield whole
    for header in INCLUDE.findall(text):
        places = (path.parent, ROOT, ROOT / "csrc", ROOT / "csrc/include")
        found = [Path(os.path.normpath(place / header)) for place in places]
        used = next((folder_of(each) for each in found if each.is_file()), home)
        if not (used and used.name in allowed) or (path.suffix != ".pyx" and header == "Python.h"):
            yield header
    if PUBLIC in allowed and path.suffix == ".py":
        hidden = set().union(*(MEMBERS[each] for each in {"client", "server"} - allowed))
        used = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
        yield from used & hidden - MEMBERS[home.name]


def test_each_file_uses_only_what_its_folder_may():
    found = {
        str(path.relative_to(ROOT)): used
        for path in SOURCES
        if (used := sorted(breaches(path, path.read_text())))
    }
    assert found == {}


def test_the_table_has_every_folder_and_no_cycle():
    packages = {path.parent for path in (ROOT / "src/stepwire").glob("*/__init__.py")}
    assert packages <= MAY_USE.keys()
    above = {PUBLIC}
    for folder, names in MAY_USE.items():
        assert names <= above, f"{folder.name} may use only the rows above it"
        above.add(folder.name)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("wire/new.py", "import stepwire"),
        ("wire/new.pyx", "cimport stepwire.coordinator.native as native"),
        ("wire/new.pxd", 'cdef extern from "transports/stream/link.hpp" nogil:'),
        ("coordinator/new.pxd", "from stepwire.store._store cimport (\n    Store\n)"),
        ("transports/new.py", "def late():\n    from stepwire.coordinator import Coordinator"),
        ("transports/new.py", "importlib.import_module('stepwire.server.net._loop')"),
        ("transports/grpc/new.py", "from stepwire.transports._urls import list_urls"),
        ("csrc/base/new.cpp", '#include "../../transports/stream/link.hpp"'),
        ("transports/new.cpp", "#include <Python.h>"),
        ("src/stepwire/store/new.py", "from ..client import _table"),
        ("src/stepwire/store/new.py", "import torch"),
        ("src/stepwire/client/new.pyi", "from stepwire import server"),
        ("src/stepwire/spark/new.py", "from stepwire.wire import _checks"),
        ("src/stepwire/torch/new.py", "from stepwire.client._table import Table"),
        ("src/stepwire/cli/new.py", "settings = table._remote.settings"),
    ],
)
def test_each_kind_of_breach_is_found(file, text):
    assert len(list(breaches(ROOT / file, text))) == 1
