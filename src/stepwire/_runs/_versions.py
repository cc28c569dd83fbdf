"""Whether a saved state that has no rows belongs with a table as it is now."""

from stepwire.checkpoint._description import version_of
from stepwire.client._client import Dense, Table
from stepwire.client._table import BaseTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error


def is_followed(table: Table | Dense) -> bool:
    """A follower's rows are meant to move on from the dense layers that serve with them."""
    return table.client.stats()[0]["following"] is not None


def model_id(table: BaseTable) -> str:
    """The part of the table's version that no step changes."""
    first = table._remote.reports(table._cluster.deadline())[0]
    return version_of(first.lineage.model, []).partition("-")[0]


def check_version(table: Table, saved: str) -> None:
    """Refuses to put dense layers that were saved beside one version together with another."""
    if is_followed(table):
        now, saved = model_id(table), saved.partition("-")[0]
    else:
        now = table.version
    if now != saved:
        raise mixed(table, f"version {saved}, not {now}")


def mixed(table: Table, how: str) -> StepwireError:
    return error(
        Code.STEP_MISMATCH,
        f"the state has no rows of table {table.name!r}, and was saved beside other ones than it "
        f"has now ({how}); save the tables with the state and load them first, as client.save() "
        "and client.load() do, or in PyTorch Checkpoints",
    )
