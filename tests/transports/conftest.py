import re
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs/reference/transports.md"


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
    """The module of the plug-in in the manual, installed for unix://."""
    manual = MANUAL.read_text().partition("## Writing a plug-in")[2]
    source, entry = re.search(r"```python\n(.*?)```.*?```toml\n.*?\n(.*?)\n", manual, re.S).groups()
    install("stepwire_unix", source, entry.replace('"', ""))
    return __import__("stepwire_unix")
