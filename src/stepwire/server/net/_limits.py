"""What a server lets one peer cost."""

from dataclasses import dataclass, fields

from stepwire.checkpoint._transfer_messages import TABLE_BITS
from stepwire.coordinator._steps import HELD_BYTES_DEFAULT
from stepwire.wire import _checks
from stepwire.wire._messages import FRAME_BYTES_MIN


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A server's limits, as in `Server(urls, limits=Limits(...))`. See docs/reference/limits.md."""

    chunk_bytes: int = (256 << 10) + 64
    """The payload size that clients cut a step into. The 64 let the widest row fit."""
    frame_bytes: int = 256 << 20
    """The longest request, which bounds the keys of one pull from one shard."""
    held_bytes: int = HELD_BYTES_DEFAULT
    """The chunks that one table holds for the step in flight."""
    backlog_bytes: int = 1 << 30
    """Each queue: a connection's requests, its replies, handlers' calls, and postponed changes."""
    log_bytes: int = 256 << 20
    """The log is compacted when it passes both this and four times the tables."""
    stall_seconds: int = 300
    """How long a peer may stop in the middle of a frame, or leave its replies unread."""
    hello_seconds: int = 5
    """How long a new connection has to finish the hello."""
    hellos: int = 256
    """The connections in their hello. The oldest makes way, and a real client dials again."""
    connections: int = 1 << 17
    """The clients at once: two for each rank of the largest world. `ulimit -n` is often lower."""
    tables: int = 1 << TABLE_BITS
    """The tables and dense parameters. The default is the most that a save can number."""
    calls: int = 1024
    """The calls of handlers that are running or waiting."""
    transfers: int = 256
    """The saves, loads, listings, digests and followers at once."""

    def __post_init__(self) -> None:
        for field in fields(self):
            _checks.integer(field.name, getattr(self, field.name), 1)
        _checks.integer("frame_bytes", self.frame_bytes, FRAME_BYTES_MIN, 2**32 - 1)
        _checks.integer("chunk_bytes", self.chunk_bytes, 128)
        if self.chunk_bytes > self.frame_bytes:
            raise ValueError(
                f"chunk_bytes ({self.chunk_bytes:,}) must fit frame_bytes ({self.frame_bytes:,}); "
                "set both"
            )
        _checks.integer("tables", self.tables, 1, 1 << TABLE_BITS)
