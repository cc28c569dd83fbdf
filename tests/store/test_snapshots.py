"""Snapshots and lists of changes, against a table that is changed at random while they are read."""

import random

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint import _part
from stepwire.checkpoint._columns import fingerprints
from stepwire.checkpoint._snapshot import ChangedKeys, Snapshot
from stepwire.store._settings import TableSettings
from tests.support.replaying import Replaying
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
        self.rng, self.draws = random.Random(seed), np.random.default_rng(seed)
        settings = TableSettings(
            3, sw.Adagrad(0.1), admission=sw.MinCount(2), evict_after=evict_after
        )
        self._replaying, self.can_undo = Replaying("t", settings), False
        self.storage, self.store = self._replaying.storage, self._replaying.store
        for _ in range(4):
            self.step()

    @property
    def clock(self):
        return self._replaying.clock

    def keys(self):
        # There are enough of them for the index to split while it is being read.
        return self.draws.integers(3000 + 600 * self.clock, size=2500).astype(np.uint64)

    def step(self):
        keys = np.unique(self.keys())
        self._replaying.step(keys, self.draws.random((len(keys), 3), np.float32), 0.1, True)
        self.can_undo = True

    def undo(self):
        self._replaying.undo()
        self.can_undo = False

    def change(self):
        kind, keys = self.rng.choice(["step", "step", "undo", "assign", "delete"]), self.keys()
        if kind == "assign":
            rows = self.draws.random((300, 3), np.float32)
            self.store.assign(keys[:300], rows, self.rng.random() < 0.5)
        elif kind == "delete":
            self.store.delete(keys[:300])
        elif kind == "undo" and self.can_undo:
            self.undo()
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
    table.undo()
    expected = entries(parts_of(table.store))
    assert snapshot.rows == table.store.rows
    assert entries(table.read_meanwhile(snapshot)) == expected


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_delta_by_comparing_and_one_by_listed_changes_both_give_the_table(table, rewinds):
    base, changes = parts_of(table.store), ChangedKeys(table.store, 10)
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
