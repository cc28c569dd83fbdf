"""What a storage can do beyond pulls and steps, and the refusal of what it cannot."""

import enum

from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error


class Capability(enum.Flag):
    # A plug-in store may offer the first four.
    ASSIGN = enum.auto()
    DELETE = enum.auto()
    COUNT_ROWS = enum.auto()
    SAVE_STATE = enum.auto()
    """The storage is durable by itself, and keeps a state for each table."""
    SNAPSHOT = enum.auto()
    """Whole tables can be read, installed and dropped, with their slots."""
    MEASURE = enum.auto()
    """A store knows its rows and bytes at no cost."""
    RESERVE = enum.auto()
    """A step or a pull on several tables is one pass over them, and a step is all or nothing."""
    SKIP = enum.auto()
    """A store need not hear of a step that leaves its table out."""
    UNDO = enum.auto()
    ADD = enum.auto()
    """A step's floats can be added to the weights, past the optimizer."""
    IN_PLACE = enum.auto()
    """A store is safe with gradients that their client can still change."""


def not_offered(capability: Capability, table: str | None = None) -> StepwireError:
    """The error for this table, or with None for every table."""
    subject = "every table of this server" if table is None else f"table {table!r}"
    if capability is Capability.SNAPSHOT:
        return error(
            Code.UNSUPPORTED,
            f"{subject} is in a plug-in store, whose rows the server cannot list, save, load or "
            "drop; ask the store through one of the server's handlers",
        )
    return error(
        Code.UNSUPPORTED,
        f"{subject} is in a plug-in store that has no {str(capability.name).lower()}(); add that "
        "to the store, as docs/guides/stores.md describes",
    )


def of_methods(names: set[str]) -> Capability:
    """The capabilities of a plug-in store that has these optional methods."""
    if len(names & {"save_state", "list_tables"}) == 1:
        raise ValueError("a store must have both save_state and list_tables, or neither")
    found = Capability(0)
    for name in names - {"list_tables"}:
        found |= Capability[name.upper()]
    return found
