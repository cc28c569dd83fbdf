"""`stepwire`, with tables that keep nothing to undo a step with. It shows what that costs."""

import sys
from unittest import mock

from stepwire.cli import main
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._capabilities import Capability

if __name__ == "__main__":
    with mock.patch(
        "stepwire.server.shard._catalog.ServedTable",
        lambda table_id, steps, settings, capabilities: ServedTable(
            table_id, steps, settings, capabilities & ~Capability.UNDO
        ),
    ):
        sys.exit(main())
