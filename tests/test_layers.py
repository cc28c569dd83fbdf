"""Holds the source to the "May use" column of docs/internals/architecture.md, which it reads.

A row's name is its folder's path below src/stepwire, such as `client/rpc`, or else the folder's
own name. A name also stands for the rows inside it, so `client` includes `client/rpc`.
"""

import ast
import importlib
import os
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/stepwire"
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
    "cramjam": "formats",
    "grpc": "grpc",
    "pytest": "testing",
}
MODULE_SUFFIXES = (".py", ".pyi", ".pyx", ".pxd")
SUFFIXES = (*MODULE_SUFFIXES, ".h", ".hpp", ".cpp")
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


def name_of(folder):
    return str(folder.relative_to(PACKAGE)) if PACKAGE in folder.parents else folder.name


def is_among(folder, names):
    return folder is not None and any(f"{name_of(folder)}/".startswith(f"{n}/") for n in names)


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
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(module), *_],
            ):
                yield module, None


def includes(path, text):
    """Each as it is written, and with its file, or None for a header that is not ours."""
    places = (path.parent, ROOT, ROOT / "csrc", ROOT / "csrc/include")
    for header in INCLUDE.findall(text):
        found = (Path(os.path.normpath(place / header)) for place in places)
        yield header, next(filter(Path.is_file, found), None)


def is_public(module, name):
    return module in PUBLIC_PACKAGES and name in (None, *importlib.import_module(module).__all__)


def private_members(folder):
    text = "".join(path.read_text() for path in SOURCES if folder_of(path) == folder)
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", text))


MEMBERS = {folder: private_members(folder) for folder in MAY_USE}


def breaches(path, text):
    home = folder_of(path)
    allowed = {name_of(home), *MAY_USE[home]}
    for module, name in imports(path, text):
        top, whole = module.partition(".")[0], f"{module}.{name}" if name else module
        if not top or home.name not in EXTRAS.get(top, home.name).split():
            yield whole
        elif top in ("stepwire", "csrc", "tests", "perf", "examples"):
            used = folder_of(path_of(whole))
            if not is_among(used, allowed) and not (PUBLIC in allowed and is_public(module, name)):
                yield whole
    for header, file in includes(path, text):
        used = home if file is None else folder_of(file)
        if not is_among(used, allowed) or (path.suffix != ".pyx" and header == "Python.h"):
            yield header
    if PUBLIC in allowed and path.suffix == ".py":
        closed = [each for each in MAY_USE if is_among(each, {"client", "server"} - allowed)]
        hidden = set().union(*(MEMBERS[each] for each in closed))
        used = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
        yield from used & hidden - MEMBERS[home]


def module_of(path):
    """A module's source, declarations and stub are one module. Each file of C or C++ is its own."""
    return path.with_suffix("") if path.suffix in MODULE_SUFFIXES else path


def uses(texts):
    """The modules that each module of these files names, wherever in a file it does so."""
    graph = {module_of(path): set() for path in texts}
    for path, text in texts.items():
        used = {file for _, file in includes(path, text)}
        for module, name in imports(path, text):
            if module.partition(".")[0] in ("stepwire", "csrc"):
                named = [path_of(f"{module}.{name}" if name else module), path_of(module)]
                candidates = (each for place in named for each in (place, place / "__init__"))
                used.add(next((each for each in candidates if each in graph), None))
        graph[module_of(path)] |= used & graph.keys() - {module_of(path)}
    return graph


def circles(texts):
    """Each group of modules that all lead to each other, with who uses whom inside it."""
    graph, reach = uses(texts), {}
    for start, used in graph.items():
        reach[start], todo = set(), set(used)
        while todo:
            reach[start] |= todo
            todo = set().union(*(graph[each] for each in todo)) - reach[start]
    groups = {frozenset(each for each in reach[start] if start in reach[each]) for start in graph}
    return sorted(
        sorted(
            f"{user.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
            for user in group
            for used in graph[user] & group
        )
        for group in groups
        if group
    )


def misplaced_rows(table):
    above = {PUBLIC}
    for folder, names in table.items():
        inner = {
            name_of(each) for each in table if each != folder and is_among(each, [name_of(folder)])
        }
        if not names | inner <= above:
            yield name_of(folder)
        above.add(name_of(folder))


def missing_rows(table):
    """Where one package has a row, each package beside it needs one."""
    parents = {folder.parent for folder in table if PACKAGE in folder.parents}
    packages = {path.parent for parent in parents for path in parent.glob("*/__init__.py")}
    return sorted(map(name_of, packages - table.keys()))


def test_each_file_uses_only_what_its_folder_may():
    found = {
        str(path.relative_to(ROOT)): used
        for path in SOURCES
        if (used := sorted(breaches(path, path.read_text())))
    }
    assert found == {}


def test_each_row_uses_only_the_rows_above_it():
    assert list(misplaced_rows(MAY_USE)) == []


def test_the_table_has_every_folder():
    assert missing_rows(MAY_USE) == []


def test_no_modules_use_each_other():
    assert circles({path: path.read_text() for path in SOURCES}) == []


def test_each_private_module_is_used():
    graph = uses({path: path.read_text() for path in SOURCES})
    private = {module for module in graph if re.fullmatch(r"_[a-z]\w*", module.name)}
    unused = private.difference(*graph.values())
    # A process is started on the first, and the second is compiled into the library.
    assert unused == {PACKAGE / "testing/_preload", ROOT / "wire/_core"}


def test_no_two_modules_of_the_client_and_the_server_share_a_name():
    files = (path for path in SOURCES if is_among(folder_of(path), ["client", "server"]))
    names = Counter(module.name for module in set(map(module_of, files)))
    assert [name for name, count in names.items() if count > 1] == ["__init__"]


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
        ("src/stepwire/torch/new.py", "from stepwire.client._client import Table"),
        ("src/stepwire/cli/new.py", "settings = table._remote.settings"),
        ("src/stepwire/cli/new.py", "session._membership.leave(0)"),
        ("src/stepwire/client/rpc/new.py", "from stepwire.client.sessions._modes import Sync"),
        ("src/stepwire/client/rpc/new.py", "from stepwire.client import _contents"),
        ("src/stepwire/client/rpc/new.pyx", "from stepwire.checkpoint._columns cimport take"),
        ("src/stepwire/client/checkpoints/new.pyi", "from stepwire.client import sessions"),
        ("src/stepwire/store/new.py", "from stepwire.client.rpc._deadline import Deadline"),
    ],
)
def test_each_kind_of_breach_is_found(file, text):
    assert len(list(breaches(ROOT / file, text))) == 1


@pytest.mark.parametrize(
    ("rows", "misplaced"),
    [
        ({"client/rpc": {"client/sessions"}, "client/sessions": set()}, "client/rpc"),
        ({"client/rpc": {"client"}, "client": set()}, "client/rpc"),
        ({"client": set(), "client/rpc": {"client"}}, "client"),
    ],
)
def test_a_misplaced_row_is_found(rows, misplaced):
    table = {PACKAGE / name: names for name, names in rows.items()}
    assert list(misplaced_rows(table)) == [misplaced]


@pytest.mark.parametrize("name", ["store", "client/repairs"])
def test_a_missing_row_is_found(name):
    table = {folder: names for folder, names in MAY_USE.items() if folder != PACKAGE / name}
    assert missing_rows(table) == [name]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("_c.py", "from stepwire.store._a import A"),
        ("_c.py", "from stepwire.store import _a"),
        ("_c.py", "import stepwire.store._a"),
        ("_c.py", "if TYPE_CHECKING:\n    from stepwire.store._a import A"),
        ("_c.py", "def late():\n    from stepwire.store._a import A"),
        ("_c.py", "import_module('stepwire.store._a')"),
        ("_c.py", "__import__('stepwire.store._a', fromlist=['A'])"),
        ("_c.py", "from stepwire.store import A"),
        ("_c.pyi", "from stepwire.store._a import A"),
        ("_c.pyx", "from stepwire.store._a cimport A"),
        ("_c.pxd", "cimport stepwire.store._a as a"),
    ],
)
def test_each_kind_of_circle_is_found(file, text):
    folder = PACKAGE / "store"
    chain = {
        folder / "__init__.py": "from stepwire.store._a import A",
        folder / "_a.py": "from stepwire.store._b import B",
        folder / "_b.pxd": "from stepwire.store._c cimport C",
        folder / "_b.pyx": "from stepwire.store._b cimport B",
        folder / "_c.pyx": "",
    }
    assert circles(chain) == []
    [circle] = circles(chain | {folder / file: text})
    assert "src/stepwire/store/_b uses src/stepwire/store/_c" in circle


def test_a_circle_of_headers_is_found():
    first, second = [path for path in SOURCES if path.suffix == ".hpp"][:2]
    texts = {first: f'#include "{second.relative_to(ROOT)}"', second: ""}
    assert circles(texts) == []
    assert len(circles(texts | {second: f'#include "{first.relative_to(ROOT)}"'})) == 1
