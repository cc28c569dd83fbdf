"""A run's claim to a table, which is the table's note on the first shard."""

import contextlib
import secrets
from typing import NamedTuple, Self

import msgspec

from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.wire._codes import Op
from stepwire.wire._messages import LOAD_NOTE, Note, Status, StatusRequest

UNFINISHED = ""


class Run(NamedTuple):
    """One rank of a run."""

    id: str
    """Ranks that have neither a process group nor a job share the empty id."""
    rank: int
    world: int
    is_drawn: bool
    """The id is this launch's alone. A job's name comes back with every restart."""


class Claim(msgspec.Struct, frozen=True):
    run: str
    upload: str | None = None
    """The version that the run's upload left, or UNFINISHED. With None it has uploaded nothing."""
    made_it: bool = False
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))

    def write(self, table: RemoteTable) -> str:
        """Returns the note."""
        text = msgspec.json.encode(self).decode()
        call = table.cluster.call(Op.NOTE, [Note(text), *[None] * len(table.ids[1:])], table.ids)
        table.cluster.finish(call, f"a claim to {table.name!r}")
        return text


class Standing(NamedTuple):
    """Who has a table, at one moment."""

    note: str
    claim: Claim | None
    author: str
    step: int
    has_session: bool
    has_connected_rank: bool
    absent_ranks: list[int]
    unopened_ranks: list[int]

    @classmethod
    def of(cls, table: RemoteTable) -> Self:
        cluster, request = table.cluster, StatusRequest(ranks=True, disconnected=True, usage=True)
        call = cluster.finish(cluster.call(Op.STATUS, request, table.ids), f"about {table.name!r}")
        first, *_ = shards = cluster.replies(call, Status)
        if first.usage is None:
            raise cluster.bad_reply(0, "a status lacks its usage")
        claim = None
        with contextlib.suppress(msgspec.DecodeError):
            claim = msgspec.json.decode(first.usage.note, type=Claim)
        return cls(
            first.usage.note,
            claim,
            first.usage.author,
            max(each.clock for each in shards),
            any(each.session for each in shards),
            any(each.usage and each.usage.has_connected_rank for each in shards),
            first.unopened + first.disconnected,
            first.unopened,
        )

    @property
    def is_loaded(self) -> bool:
        """Whether the table has been loaded, and no run has claimed it since."""
        return self.note.startswith(LOAD_NOTE)

    def is_claimed_by(self, run: Run) -> bool:
        return self.claim is not None and self.claim.run == run.id
