"""The one entrance to a shard's state, for requests, for recovery and for followers."""

from collections.abc import Iterable, Sequence

from stepwire.coordinator._events import Event, Stepped
from stepwire.coordinator._replay import check_step, lost_by_restart
from stepwire.coordinator._steps import Workspace
from stepwire.log import _changes as changes
from stepwire.log._changes import Change
from stepwire.server.net._tasks import Signal
from stepwire.server.shard import _loads, _repairs, _table_changes
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._journal import Journal
from stepwire.server.shard._plan import Plan, just
from stepwire.server.shard._pulls import finish_pulls
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._session_path import send_ready_replies, wake_waiting_opens
from stepwire.server.shard._step_writer import StepWriter
from stepwire.store._store import Storage


class Shard:
    """Only the loop's thread uses a shard. Its journal keeps nothing until end_recovery().

    A payload of the data path enters through `_session_path.pyx`, and takes the same stages without
    the GIL, in the `StepWriter`.
    """

    def __init__(self, storage: Storage, workspace: Workspace, is_copy: bool = False) -> None:
        self._step_writer = StepWriter(self._record_event)
        self.catalog = Catalog(storage, workspace, self._step_writer, is_copy)
        self.changed = Signal()
        """Tables have come or gone, or one that was asked to report its next change has changed."""

    def apply(self, change: Change | Stepped, data: bytes | memoryview = b"") -> None:
        """Checks a change, reserves its memory, journals it, writes it, and wakes who waits for it.

        So the journal has no change that was refused, and lacks none that anybody has seen.
        """
        if isinstance(change, Stepped):
            self._replay(change, data)
            return
        journal, data = self._step_writer.journal, bytes(data)
        plan = self._plan(change, data)
        for table in plan.rewritten:
            finish_pulls(table)
        write = plan.reserve()
        try:
            journal.record(change, data)
            affected = write() or ()
        except BaseException as cause:
            journal.record_failure(cause)
            raise
        journal.record_outcome(affected)
        self._wake(affected)
        if isinstance(change, changes.Dropped | changes.LoadEnded):
            for table in affected:
                wake_waiting_opens(table)
        if isinstance(change, changes.Created | changes.Dropped | changes.LoadEnded):
            self.changed.emit()

    def end_recovery(self, journal: Journal) -> None:
        """From now on changes go to this journal. The first ones end what the restart cut short."""
        self._step_writer.journal = journal
        for load in list(self.catalog.loads):
            self.apply(changes.LoadEnded(load, None))
        for table in self.catalog.tables:
            if (failure := lost_by_restart(table.steps)) is not None:
                self.apply(changes.Happened(table.id, failure))
            table.release_undo()

    # Connections and pauses end with the process, so they are no changes. They can still end waits.

    def connect(self, lead: ServedTable, rank: int, connection: int) -> None:
        lead.steps.connect(rank, connection)
        self._wake([lead])

    def disconnect(self, seats: Sequence[tuple[ServedTable, int]]) -> None:
        for lead, rank in seats:
            lead.steps.disconnect(rank)
        self._wake(dict.fromkeys(lead for lead, _ in seats))

    def pause(self, table: ServedTable) -> None:
        """Keeps steps from being applied to the table until resume(). Pauses may overlap."""
        table.steps.pause()

    def resume(self, table: ServedTable) -> None:
        lead = table.lead  # A step that fails now ends the session.
        table.steps.resume()
        self._wake([lead])

    def _plan(self, change: Change, data: bytes) -> Plan:
        catalog = self.catalog
        match change:
            case changes.Created():
                return _table_changes.create(catalog, change)
            case changes.Dropped():
                return _table_changes.drop(catalog, change)
            case changes.Assigned():
                return _table_changes.assign(catalog, change, data)
            case changes.Deleted():
                return _table_changes.delete(catalog, change, data)
            case changes.Noted():
                return _table_changes.note(catalog, change)
            case changes.Happened():
                return _table_changes.take_event(catalog, change)
            case changes.Start():
                return _table_changes.remember_past(catalog, change)
            case changes.Doubted():
                return _table_changes.doubt(catalog, change)
            case changes.Trusted():
                return _table_changes.trust(catalog)
            case changes.UndoPart():
                return _table_changes.restore_undo_part(catalog, change, data)
            case changes.Frozen():
                return _repairs.freeze(catalog, change)
            case changes.Settled():
                return _repairs.settle(catalog, change)
            case changes.LoadBegan():
                return _loads.begin(catalog, change)
            case changes.LoadPart():
                return _loads.add_part(catalog, change, data)
            case changes.LoadEnded():
                return _loads.end(catalog, change)
            case changes.Stopped():
                return just(lambda: None)

    def _replay(self, stepped: Stepped, data: bytes | memoryview) -> None:
        lead = self.catalog.with_id(stepped.lead)
        tables = [self.catalog.with_id(each.table).steps for each in stepped.tables]
        check_step(lead.steps, stepped, tables)
        lead.steps.replay(stepped, tables, data)
        self._wake([lead])

    def _record_event(self, lead_id: int, event: Event) -> None:
        """A payload has had the library make this change. The data path sends the replies."""
        journal = self._step_writer.journal
        journal.record(changes.Happened(lead_id, event), b"")
        journal.record_outcome(
            _table_changes.after_event(self.catalog, self.catalog.with_id(lead_id))
        )

    def _wake(self, tables: Iterable[ServedTable]) -> None:
        for table in tables:
            send_ready_replies(table)
