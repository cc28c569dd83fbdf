"""The manual lists every code and operation, with its number."""

import re
from pathlib import Path

from stepwire.wire._codes import Code, Op

DOCS = Path(__file__).parents[2] / "docs"


def test_every_error_code_is_listed():
    page = (DOCS / "reference/troubleshooting.md").read_text()
    listed = re.findall(r"^\| `([a-z_]+)` \((\d+)\) \| [^|]+ \| [^|]+ \|$", page, re.M)
    errors = [code for code in Code if code not in (Code.OK, Code.WAIT)]
    assert sorted(listed) == sorted((code.name.lower(), str(int(code))) for code in errors)


def test_every_operation_is_listed():
    page = (DOCS / "internals/protocol.md").read_text()
    listed = re.findall(r"^\| (\d+) \| `([A-Z_]+)` \|", page, re.M)
    assert sorted(listed) == sorted((str(int(op)), op.name) for op in Op)
