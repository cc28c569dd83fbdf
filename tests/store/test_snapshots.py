"""Snapshots and lists of changes, against a table that is changed at random while they are read."""

import random

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint import _part
from stepwire.checkpoint._columns import fingerprints
from stepwire.checkpoint._snapshot import Changes, Snapshot
from stepwire.log._writer import Kind, StepReplayer
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from tests.support.shares import parts_of, rest_of


def entries(parts, below=None):
    """By key. No key may come twice."""
    found, seen = dict(below or {}), []
    for part in parts:
        seen += [*part.keys, *part.counter_keys, *part.deleted]
        for key in part.deleted:
            found.pop(key, None)
        for n, key in enumerate(part.keys):
            columns = part.values[n], part.slots[n], part.touched[n : n + 1]
            found[key] = b"".join(each.tobytes() for each in columns)
        for n, key in enumerate(part.counter_keys):
            found[key] = part.counts[n], part.counter_touched[n : n + 1].tobytes()
    assert len(seen) == len(set(seen))
    return found


class Trained:
    def __init__(self, seed, evict_after):
        self.rng, self.draws, self.clock = random.Random(seed), np.random.default_rng(seed), 0
        settings = TableSettings(
            3, sw.Adagrad(0.1), admission=sw.MinCount(2), evict_after=evict_after
        )
        self.storage = NativeStorage(None)
        self.store, self.can_undo = self.storage.open("t", settings), False
        for _ in range(4):
            self.step()

    def keys(self):
        # There are enough of them for the index to split while it is being read.
        return self.draws.integers(3000 + 600 * self.clock, size=2500).astype(np.uint64)

    def step(self):
        keys, replayer = np.unique(self.keys()), StepReplayer()
        head = np.array([1, 1, 0, 7, 1 << 32, 1 << 32, 1, 0, len(keys) | 3 << 32], np.uint64)
        rate_and_flags = np.float32(0.1).tobytes() + np.uint32(2).tobytes()
        grads = self.draws.random((len(keys), 3), np.float32)
        body = head.tobytes() + rate_and_flags + keys.tobytes() + grads.tobytes()
        replayer.apply(replayer.read(Kind.STEP, body)[-1][0], self.store, 3, self.clock)
        self.clock, self.can_undo = self.clock + 1, True

    def change(self):
        kind, keys = self.rng.choice(["step", "step", "undo", "assign", "delete"]), self.keys()
        if kind == "assign":
            rows = self.draws.random((300, 3), np.float32)
            self.store.assign(keys[:300], rows, self.rng.random() < 0.5)
        elif kind == "delete":
            self.store.delete(keys[:300])
        elif kind == "undo" and self.can_undo:
            self.store.undo_step()
            self.clock, self.can_undo = self.clock - 1, False
        else:
            self.step()

    def read_meanwhile(self, snapshot):
        parts = []
        while not snapshot.is_finished:
            self.change()
            parts.append(snapshot.read())
        return list(filter(None, parts))


@pytest.fixture(params=[(seed, after) for seed in range(4) for after in (None, 3)], ids=str)
def table(request, monkeypatch):
    monkeypatch.setattr(_part, "PART_BYTES", 30_000)
    made = Trained(*request.param)
    yield made
    assert made.storage.snapshot_bytes == 0


def test_two_snapshots_each_have_their_own_moment(table):
    first, expected = Snapshot(table.store), entries(parts_of(table.store))
    table.change()
    second, later = Snapshot(table.store), entries(parts_of(table.store))
    assert entries(table.read_meanwhile(first)) == expected
    assert entries(table.read_meanwhile(second)) == later != expected


def test_a_rewound_snapshot_is_the_table_after_an_undo(table):
    table.store.assign(table.keys()[:50], np.ones((50, 3), np.float32), True)
    table.store.delete(table.keys()[:50])
    (snapshot := Snapshot(table.store)).rewind()
    table.store.undo_step()
    table.clock, table.can_undo = table.clock - 1, False
    expected = entries(parts_of(table.store))
    assert snapshot.rows == table.store.rows
    assert entries(table.read_meanwhile(snapshot)) == expected


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_delta_by_comparing_and_one_by_listed_changes_both_give_the_table(table, rewinds):
    base, changes = parts_of(table.store), Changes(table.store, 10)
    for _ in range(3):
        table.change()
    table.step()
    evicts = table.store.settings.evict_after is not None
    snapshots = [Snapshot(table.store), Snapshot(table.store)]
    snapshots += [] if evicts else [Snapshot(table.store, since=changes)]
    whole, compared, *listed = snapshots
    for each in snapshots * rewinds:
        each.rewind()
    for part in base[:1]:
        compared.compare(*fingerprints(part))
    expected = entries(rest_of(whole))
    for part in base[1:]:
        table.change()
        compared.compare(*fingerprints(part))
    for snapshot in (compared, *listed):
        assert entries(table.read_meanwhile(snapshot), entries(base)) == expected
    changes.close()
