"""`stepwire`, with tables that keep nothing to undo a step with. It shows what that costs."""

import sys
from functools import partial
from unittest import mock

from stepwire.cli import main
from stepwire.server.shard._served_table import ServedTable

if __name__ == "__main__":
    with mock.patch(
        "stepwire.server.shard._catalog.ServedTable",
        lambda *arguments, **_: partial(ServedTable, is_alone=True)(*arguments),
    ):
        sys.exit(main())
