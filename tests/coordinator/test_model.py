"""Generated runs through the coordinator and through the model."""

import dataclasses
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import stepwire as sw
from stepwire.coordinator import Coordinator
from stepwire.wire import Header, Kind, pack
from tests.coordinator.model import Model

KEYS = [0, 1, 2, 2**63, 2**64 - 1]
VALUES = [0.0, -0.0, 1.0, -1.0, 0.1, 1e8, -1e8, 1e-45, 3e38]
MISHAPS = [None] * 24 + [
    *("query", "close", "close", "close", "abort", "step", "stranger", "old id", "world"),
    *("dim", "rate", "divisor", "chunks", "other rows", "nan", "store"),
]
MUST_REACH = {
    *("start", "replacement", "early abort", "abort", "failed", "end", "retry", "late retry"),
    *("after close", "early step", "overflow", "empty commit", "commit of 1", "commit of 3"),
    *("unknown_session", "config_mismatch", "session_failed", "uncommitted_close", "out_of_order"),
    *("chunk_count_changed", "conflicting_retry", "apply_failed", "session_ended", "not_finite"),
}


def next_exchange(model, mishap, pick):
    """What a rank of the model's session could send now, spoilt by the mishap."""
    live = model.session if model.session and not model.session.failed else None
    session, step = (live.id, live.committed + 1) if live else (max(model.past, default=0) + 1, 0)
    if mishap == "old id":
        session = max(session - 1, 1)
    world, dim = 1 + session % 3, 1 + session % 2
    rank = pick % world
    chunks = 1 + (rank + step) % 2
    chunk = pick // 3 % chunks
    header = Header(session=session, step=step, rank=rank, world=world, dim=dim, chunk=chunk)
    changes = {
        "query": {"kind": Kind.QUERY},
        "close": {"kind": Kind.CLOSE, "step": max(step - bool(pick % 5), 0)},
        "abort": {"kind": Kind.ABORT},
        "step": {"step": max(step + (-1, 1)[pick % 2], 0)},
        "stranger": {"session": session + 3, "kind": Kind(pick % 4)},
        "old id": {"kind": Kind(pick % 4)},
        "world": {"world": world + 1, "divisor": 1},
        "dim": {"dim": dim + 1},
        "rate": {"learning_rate": 0.5},
        "divisor": {"divisor": 1},
        "chunks": {"chunks": chunks + 1},
    }
    header = dataclasses.replace(
        header, **{"chunks": chunks, "divisor": world} | changes.get(mishap, {})
    )
    # The same place gives the same rows, so sending it twice is a retry.
    rng = random.Random(str((session, step, rank, chunk, mishap == "other rows")))
    rows = rng.randrange(4) if header.kind == Kind.SUBMIT else 0
    keys = np.array(rng.choices(KEYS, k=rows), np.uint64)
    grads = np.array(rng.choices(VALUES, k=rows * header.dim), np.float32)
    if mishap == "nan":
        grads[-1:] = (np.nan, np.inf, -np.inf)[pick % 3]
    return header, keys, grads.reshape(rows, header.dim)


def compare(run):
    model, applied = Model(), []

    def apply(table, keys, grads, header):
        applied.append((header.session, header.step, keys.tolist(), grads.tobytes()))
        if mishap == "store":
            raise OSError("the store is down")

    coordinator = Coordinator(apply)
    for mishap, pick in run:
        exchange = next_exchange(model, mishap, pick)
        try:
            got = coordinator.exchange("items", pack(*exchange))
        except sw.StepwireError as refusal:
            got = refusal.code
            model.events.add(got)
        assert got == model.exchange(*exchange, store_fails=mishap == "store")
        assert applied == model.applied
    return model.events


def test_the_coordinator_is_the_model():
    reached = set()
    # As bytes, because a long list of pairs is slow to draw.
    pairs = st.binary(min_size=400, max_size=400).map(
        lambda data: [(MISHAPS[data[at] % len(MISHAPS)], data[at + 1]) for at in range(0, 400, 2)]
    )

    @settings(max_examples=100)
    @given(pairs)
    def check(run):
        reached.update(compare(run))

    check()
    assert sorted(MUST_REACH - reached) == []
