"""A request off the data path, and how its outcome becomes its reply."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from stepwire.log._notes import RequestId
from stepwire.server.net._connection import ClientConnection
from stepwire.server.shard._served_table import ServedTable
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error, status_of
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")


class Tagged(NamedTuple):
    """A reply that has a number in its frame's tag."""

    tag: int
    body: bytes


Reply = Struct | bytes | Tagged | None
"""None: the reply will be sent later."""


@dataclass(eq=False)
class Request:
    connection: ClientConnection
    op: int
    id: int
    named_table: ServedTable | None
    tag: int
    body: bytes

    @property
    def table(self) -> ServedTable:
        if self.named_table is None:
            raise error(Code.BAD_REQUEST, f"operation {self.op} needs a table in its frame")
        if self.named_table.dropped:
            name = self.named_table.steps.name
            raise error(Code.STATE_LOST, f"table {name!r} has been dropped; create it again")
        return self.named_table

    @property
    def lasting_id(self) -> RequestId | None:
        """The same when the request is sent again on a new connection. None if it has no such."""
        return (self.connection.channel, self.id) if self.connection.channel and self.id else None

    def respond(self, work: Callable[[], Reply]) -> None:
        """Replies with what `work` returns or raises."""
        try:
            reply = work()
        except StepwireError as refusal:
            self._refuse(status_of(refusal), refusal.message)
        except MemoryError:
            self._refuse(Code.OUT_OF_MEMORY, "the server has no memory left for this request")
        except Exception as fault:
            log.exception("operation %d failed", self.op)
            self._refuse(Code.INTERNAL, f"the server met a fault of its own: {fault!r}")
        else:
            if isinstance(reply, Tagged):
                self.connection.reply(self.op, self.id, Code.OK, reply.body, reply.tag)
            elif reply is not None:
                body = reply if isinstance(reply, bytes) else encode(reply)
                self.connection.reply(self.op, self.id, Code.OK, body)
        if self.named_table is not None:
            self.named_table.send_ready_replies()

    def _refuse(self, code: Code, message: str) -> None:
        self.connection.reply(self.op, self.id, code, message.encode(errors="backslashreplace"))
