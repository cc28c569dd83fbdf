"""docs/protocol.md lists every code and operation, with its number."""

import re
from pathlib import Path

from stepwire.wire._codes import Code, Op

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()


def rows(text, name):
    return sorted((int(n), it) for n, it in re.findall(rf"^\| (\d+) \| `({name})` \|", text, re.M))


def test_every_error_code_is_listed():
    errors = [code for code in Code if code not in (Code.OK, Code.WAIT)]
    listed = rows(PAGE.partition("\n## Errors\n")[2], "[a-z_]+")
    assert listed == sorted((int(code), code.name.lower()) for code in errors)


def test_every_operation_is_listed():
    assert rows(PAGE, "[A-Z_]+") == sorted((int(op), op.name) for op in Op)
