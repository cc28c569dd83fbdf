"""The rules of docs/internals/protocol.md for raw sessions on one table, in plain Python."""

from dataclasses import dataclass, field

import numpy as np

from stepwire.testing._reference import merge
from stepwire.wire import Kind


@dataclass
class Session:
    id: int
    config: tuple
    committed: int = -1
    failed: bool = False
    closed: set = field(default_factory=set)
    counts: dict = field(default_factory=dict)
    held: dict = field(default_factory=dict)


class Model:
    """exchange() gives the committed step or an error's code. `events` says what was reached."""

    def __init__(self):
        self.session = None
        self.past = {}
        self.applied = []
        self.events = set()

    def exchange(self, header, keys, grads, store_fails):
        config = header.world, header.dim, header.learning_rate, header.divisor
        session = self.session
        if session is None or session.id != header.session:
            if past := self.past.get(header.session):
                if past.failed:
                    return "session_failed"
                return past.committed if header.kind in (1, 2) else "session_ended"
            if (session is None or session.failed) and header.kind == Kind.ABORT:
                self.events.add("early abort")
                return self.fail(Session(header.session, config), "session_failed")
            starts = header.kind == Kind.SUBMIT and header.step == 0
            if not starts or (session and not session.failed):
                return "config_mismatch" if session else "unknown_session"
            if not np.isfinite(grads).all():
                return "not_finite"
            self.events.add("replacement" if session else "start")
            session = self.session = Session(header.session, config)
        if config != session.config:
            return "config_mismatch"
        if header.kind == Kind.ABORT or session.failed:
            self.events.add("failed" if session.failed else "abort")
            return self.fail(session, "session_failed")
        if header.kind == Kind.QUERY:
            return session.committed
        if header.kind == Kind.CLOSE:
            return self.close(session, header)
        return self.submit(session, header, keys, grads, store_fails)

    def fail(self, session, code):
        session.failed = True
        self.past[session.id] = session
        return code

    def close(self, session, header):
        if header.step > session.committed:
            return "uncommitted_close"
        session.closed.add(header.rank)
        if len(session.closed) == header.world:
            self.events.add("end")
            self.past[session.id], self.session = session, None
        return session.committed

    def submit(self, session, header, keys, grads, store_fails):
        if header.step <= session.committed:
            self.events.add("late retry")
            return session.committed
        if header.step > session.committed + 1 or header.rank in session.closed:
            self.events.add("after close" if header.rank in session.closed else "early step")
            return "out_of_order"
        if session.counts.get(header.rank, header.chunks) != header.chunks:
            return "chunk_count_changed"
        if twin := session.held.get((header.rank, header.chunk)):
            if (twin[0].tobytes(), twin[1].tobytes()) != (keys.tobytes(), grads.tobytes()):
                return "conflicting_retry"
            self.events.add("retry")
            return session.committed
        if not np.isfinite(grads).all():
            return "not_finite"
        session.counts[header.rank] = header.chunks
        session.held[header.rank, header.chunk] = keys, grads
        if len(session.counts) < header.world or len(session.held) < sum(session.counts.values()):
            return session.committed
        return self.commit(session, header, store_fails)

    def commit(self, session, header, store_fails):
        with np.errstate(over="ignore"):
            merged = merge([session.held[place] for place in sorted(session.held)], header.divisor)
        rows = np.array(list(merged.values()), np.float32)
        if not np.isfinite(rows).all():
            self.events.add("overflow")
            return self.fail(session, "not_finite")
        self.events.add(f"commit of {header.world}" if merged else "empty commit")
        if merged:
            self.applied.append((session.id, header.step, list(merged), rows.tobytes()))
            if store_fails:
                return self.fail(session, "apply_failed")
        session.counts, session.held = {}, {}
        session.committed += 1
        return session.committed
