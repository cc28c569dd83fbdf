import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would, in a folder on this process's path and its children's."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    modules = []

    def install(module, source, entry):
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        (record := tmp_path / f"{module}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[stepwire.transports]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)  # Makes Python look again.

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def unix(install):
    """The module of the example plug-in, installed for unix:// as the manual says."""
    manual = (ROOT / "docs/reference/transports.md").read_text()
    entry = re.search(r"```toml\n.*\n(.*)\n", manual)[1]
    source = (ROOT / "examples/stepwire_unix.py").read_text()
    install("stepwire_unix", source, entry.replace('"', ""))
    return __import__("stepwire_unix")
