"""The two requests of a repair. docs/internals/protocol.md says how a client uses them."""

import logging

from msgspec.structs import replace

from stepwire.log._notes import Frozen, Settled
from stepwire.server.net._request import Reply, Request
from stepwire.server.shard import _repairs
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._write_barrier import WriteBarrier
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Freeze, Reports, Settle, decode

log = logging.getLogger("stepwire")


class Repairs:
    def __init__(self, catalog: Catalog, barrier: WriteBarrier) -> None:
        self._catalog, self._barrier = catalog, barrier

    def freeze(self, request: Request) -> Reply:
        wanted, catalog, steps = decode(request.body, Freeze), self._catalog, request.table.steps
        if wanted.session:
            steps.check_seat(wanted.session, wanted.rank, request.tag, request.connection.number)
        tables = [catalog.named(name) for name in dict.fromkeys(wanted.tables) if catalog.has(name)]
        if wanted.epoch:
            tables = _repairs.with_companions(catalog, tables)
        granted = all(table.steps.repair_state.epoch < wanted.epoch for table in tables)
        if granted:
            _repairs.freeze(tables, wanted.epoch)
            catalog.journal.record(Frozen([table.steps.name for table in tables], wanted.epoch))
            for table in tables:
                table.send_ready_replies()
        return Reports([table.steps.report() for table in tables], granted)

    def settle(self, request: Request) -> Reply:
        order, catalog = decode(request.body, Settle), self._catalog
        found = {each.name: each for each in order.targets if catalog.has(each.name)}
        if any(catalog.steps_of(name).repair_state.epoch != order.epoch for name in found):
            raise error(Code.SEND_AGAIN, "a later repair has taken this one's place")
        # A repeat finds them thawed, and so does nothing.
        targets = [
            each for each in found.values() if catalog.steps_of(each.name).repair_state.frozen
        ]
        moved = [
            table
            for target in targets
            if _repairs.is_moved(table := catalog.named(target.name), target)
        ]
        if self._barrier.has_to_wait(request, self.settle, moved):
            return None
        tables = _repairs.settle(catalog, order := replace(order, targets=targets))
        catalog.journal.record(Settled(order))
        for table in tables:
            table.release_undo()
            table.steps.commit_complete()
            table.send_ready_replies()
        for table in moved:
            log.info("table %r: a repair took it to step %d", table.steps.name, table.steps.clock)
        return b""
