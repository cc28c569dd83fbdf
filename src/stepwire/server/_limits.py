"""What a server lets one peer cost."""

from dataclasses import dataclass, fields

from stepwire.coordinator._steps import HELD_BYTES_DEFAULT
from stepwire.wire import _checks


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A server's limits, as in `Server(urls, limits=Limits(...))`. See docs/server.md."""

    chunk_bytes: int = (256 << 10) + 64
    """The payload size that clients cut a step into. The 64 let the widest row fit."""
    frame_bytes: int = 256 << 20
    """The longest request, which bounds the keys of one pull from one shard."""
    held_bytes: int = HELD_BYTES_DEFAULT
    """The chunks that one table holds for the step in flight."""
    backlog_bytes: int = 1 << 30
    """The requests, and apart from them the replies, that wait for one connection."""
    log_bytes: int = 256 << 20
    """The log is folded when it passes both this and four times the tables."""
    stall_seconds: int = 300
    """How long a peer may stop in the middle of a frame, or leave its replies unread."""
    hello_seconds: int = 5
    """How long a new connection has to finish the hello."""

    def __post_init__(self) -> None:
        for field in fields(self):
            _checks.integer(field.name, getattr(self, field.name), 1)
        _checks.integer("frame_bytes", self.frame_bytes, 64 << 10, 2**32 - 1)
        _checks.integer("chunk_bytes", self.chunk_bytes, 128, self.frame_bytes)
