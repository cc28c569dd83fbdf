"""Puts the coordinator's refusals into words."""

from dataclasses import dataclass

import numpy as np

from stepwire.wire import Header
from stepwire.wire._codes import Code


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A refused header, and the state of the table that refused it."""

    table: str
    header: Header
    config: Header | None
    dim: int
    opened: bool
    live: bool
    committed: int
    cause: str | None
    key: int
    announced: int
    held_bytes_max: int

    def explain(self, code: int) -> str:
        return f"table {self.table!r}: {self._reason(code)}"

    def _reason(self, code: int) -> str:
        header = self.header
        sender = f"rank {header.rank}'s step {header.step}"
        if self.cause is not None and code not in (Code.CONFIG_MISMATCH, Code.FENCED):
            return f"the session has failed, because {self.cause}. Start a new session to go on"
        match code:
            case Code.UNKNOWN_SESSION:
                return f"there is no session {header.session}; a submit for step 0 starts one"
            case Code.SESSION_FAILED | Code.APPLY_FAILED:  # Later ids have pushed its cause out.
                return "the session has failed. Start a new session to go on"
            case Code.SESSION_ENDED:
                return f"session {header.session} has ended; start one with a new id"
            case Code.CONFIG_MISMATCH:
                return self._mismatch()
            case Code.UNCOMMITTED_CLOSE:
                return (
                    f"rank {header.rank} cannot close at step {header.step}, since the last "
                    f"committed step is {self.committed}; wait for the step, or abort"
                )
            case Code.OUT_OF_ORDER:
                return (
                    f"{sender} is out of order: the table takes the whole of step "
                    f"{self.committed + 1} next, from ranks that have not closed"
                )
            case Code.CHUNK_COUNT_CHANGED:
                return (
                    f"{sender} began with {self.announced} chunks and now has {header.chunks}; "
                    "a retry must be cut the same way"
                )
            case Code.CONFLICTING_RETRY:
                return (
                    f"chunk {header.chunk} of {sender} differs from the copy already held; "
                    "a retry must send the same bytes"
                )
            case Code.NOT_FINITE:
                return (
                    f"{sender} has a NaN or infinite gradient for key {self.key}, so its chunk was "
                    "not kept; clip the gradients, or leave that row out"
                )
            case Code.LIMIT_EXCEEDED:
                return (
                    f"{sender} would take the chunks held for one step past "
                    f"{self.held_bytes_max:,} bytes; use smaller steps or more shards, or raise "
                    "the server's limit held_bytes"
                )
            case Code.FENCED:
                return (
                    f"a newer session has taken rank {header.rank}'s seat, so this one can do no "
                    "more; check that no two processes use the same rank"
                )
            case Code.OUT_OF_MEMORY:
                return f"there is not enough memory to hold {sender}; use smaller steps"
        raise AssertionError(f"the coordinator never answers {code}")

    def _mismatch(self) -> str:
        header, config = self.header, self.config
        if config is None or (self.dim and header.dim != self.dim):
            return f"its dim is {self.dim}, but rank {header.rank} sent dim {header.dim}"
        differences = [
            f"{name} {_show(getattr(header, name))} where the session has "
            f"{_show(getattr(config, name))}"
            for name in ("world", "dim", "learning_rate", "divisor")
            if getattr(header, name) != getattr(config, name)
        ]
        if header.session == config.session and differences:
            return f"rank {header.rank} sent {', and '.join(differences)}; the ranks must agree"
        if not self.live:
            return f"its last session has failed; a submit for step 0 starts {header.session}"
        kind = "opened" if self.opened else "raw"
        return f"it is taken by {kind} session {config.session}; close or abort that one first"


def _show(value: float) -> str:
    """A learning rate of 0.1 as 0.1, and not as the 0.100000001 that float32 makes of it."""
    return str(np.float32(value) if isinstance(value, float) else value)
