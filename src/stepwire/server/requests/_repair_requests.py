"""The two requests of a repair. docs/internals/protocol.md says how a client uses them."""

import logging

from msgspec.structs import replace

from stepwire.log._changes import Frozen, Settled
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.shard._repairs import moved_by, with_companions
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Freeze, Reports, Settle, decode

log = logging.getLogger("stepwire")


class RepairRequests:
    def __init__(self, context: ServerContext) -> None:
        self._shard, self._catalog, self._barrier = context.shard, context.catalog, context.barrier

    def freeze(self, request: Request) -> Reply:
        steps, served = self._catalog.with_id(request.table_id).steps, self._catalog.by_name
        wanted = decode(request.body, Freeze)
        if wanted.session:
            steps.check_seat(wanted.session, wanted.rank, request.tag, request.connection.number)
        tables = [served[name] for name in dict.fromkeys(wanted.tables) if name in served]
        if wanted.epoch:
            tables = with_companions(self._catalog, tables)
        granted = all(table.steps.repair_state.epoch < wanted.epoch for table in tables)
        if granted:
            self._shard.apply(Frozen([table.name for table in tables], wanted.epoch))
        return Reports([table.report() for table in tables], granted)

    def settle(self, request: Request) -> Reply:
        order, served = decode(request.body, Settle), self._catalog.by_name
        found = {each.name: each for each in order.targets if each.name in served}
        if any(served[name].steps.repair_state.epoch != order.epoch for name in found):
            raise error(Code.SEND_AGAIN, "a later repair has taken this one's place")
        # A repeat finds the tables thawed, and so does nothing.
        targets = [each for name, each in found.items() if served[name].steps.repair_state.frozen]
        moved = moved_by(self._catalog, targets)
        if self._barrier.has_to_wait(request, self.settle, moved):
            return None
        self._shard.apply(Settled(replace(order, targets=targets)))
        for table in moved:
            log.info("table %r: a repair took it to step %d", table.name, table.steps.clock)
        return b""
