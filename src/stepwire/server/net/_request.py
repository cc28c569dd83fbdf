"""A request off the data path, and how its outcome becomes its reply."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVarTuple

from msgspec import Struct

from stepwire.server.net._connection import ClientConnection
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error, status_of
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")


class Tagged(NamedTuple):
    """A reply that has a number in its frame's tag."""

    tag: int
    body: bytes


Reply = Struct | bytes | Tagged | None
"""With None, the reply is sent later."""
Arguments = TypeVarTuple("Arguments")


@dataclass(eq=False)
class Request:
    connection: ClientConnection
    op: int
    id: int
    table_id: int
    tag: int
    body: bytes

    def respond(self, work: Callable[[*Arguments], Reply], *arguments: *Arguments) -> None:
        """Replies with what `work` returns or raises."""
        try:
            reply = work(*arguments)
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

    def _refuse(self, code: Code, message: str) -> None:
        self.connection.reply(self.op, self.id, code, message.encode(errors="backslashreplace"))


def refuse_unknown(request: Request) -> Reply:
    raise error(Code.UNSUPPORTED, f"this server has no operation {request.op}")
