"""Where the server notes each change before it answers."""

from functools import partial

from stepwire.coordinator._events import Event
from stepwire.server._table import ServedTable
from stepwire.store._log_notes import Happened, Note
from stepwire.store._log_writer import LogWriter
from stepwire.wire._messages import encode


class Journal:
    """Keeps nothing until it has a writer: with no data directory, and during a recovery."""

    def __init__(self) -> None:
        self.writer: LogWriter | None = None

    def note(self, note: Note, data: bytes = b"") -> None:
        if self.writer is not None:
            self.writer.append_note(encode(note), data)

    def follow(self, table: ServedTable) -> None:
        """From now on the table's steps and session changes are logged."""
        if self.writer is not None:
            table.log_to(self.writer)
            table.steps.on_event = partial(self._happened, table.id)

    def _happened(self, table: int, event: Event) -> None:
        self.note(Happened(table, event))
