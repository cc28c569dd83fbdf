"""No step stores a NaN or an infinity, and no other step is refused for one."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint._columns import restore
from stepwire.checkpoint._part import Part
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from tests.support.replaying import Replaying
from tests.support.shares import StoredTable, parts_of, write_share
from tests.support.sites import raises

OPTIMIZERS = [
    sw.SGD(2),
    sw.Adagrad(0.1),
    sw.RowwiseAdagrad(0.1),
    sw.Adam(),
    sw.GroupAdagrad(0.1),
    sw.GroupAdam(),
    sw.AdamW(),
    sw.Ftrl(0.1),
]
TINY = float(np.finfo(np.float32).tiny)


def state(table):
    return table.step, len(table), table.digest()


@pytest.mark.parametrize("key", [2999, 5000], ids=["an old row", "a new row"])
@pytest.mark.parametrize("dim", [3, 16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_step_that_would_overflow_is_refused_whole(client, optimizer, dim, key):
    table = client.table("items", dim, optimizer=optimizer, evict_after=2)
    keys, grads = np.append(np.arange(1000, 4000), 5000), np.ones((3001, dim), np.float32)
    with table.session() as session:
        session.commit(np.arange(3000), grads[:3000])
        before = state(table)
        grads[keys == key, -1] = 3e38 if isinstance(optimizer, sw.SGD) else 1e20
        with raises("not_finite", f"table 'items': .*step 1 .* key {key}, so no row was changed"):
            session.commit(keys, grads)
    assert state(table) == before
    with table.session() as session:
        assert session.commit(keys, np.ones_like(grads)) == 1


def test_a_key_that_gets_no_row_cannot_overflow(client):
    table = client.table("items", 1, optimizer=sw.Adagrad(1), admission=sw.MinCount(2))
    with table.session() as session:
        session.commit([7], [[1e30]])
        with raises("not_finite", "key 7"):
            session.commit([7], [[1e30]])


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(), sw.HalfAsync(1), sw.Geo()], ids=repr)
def test_an_assigned_weight_counts_in_every_mode(client, mode):
    table = client.table("items", 1, optimizer=sw.SGD(1))
    table.assign([7], [[3.4e38]])
    with raises("not_finite", "key 7"), table.session(mode=mode) as session:
        session.commit([7], [[-1e36]])
    assert table.pull(7) == np.float32(3.4e38)


def test_changes_that_geo_ranks_add_cannot_overflow_together(client):
    table = client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Constant(1e38))
    session = table.session(mode=sw.Geo())
    session.commit([7], [[-2e38]])
    table.assign([7], [[3e38]])
    with raises("not_finite", "key 7"):
        session.flush()
    assert table.pull(7) == np.float32(3e38)


def test_a_large_moment_counts_in_later_steps(client):
    table = client.table("items", 1, optimizer=sw.Adam(1, betas=(0.5, 0), eps=1e-22))
    with table.session() as session:
        session.commit([7], [[1e18]])
        # The second moment is forgotten at once, and the first is divided by eps alone.
        with raises("not_finite", "key 7"):
            session.commit([7], [[0.0]])


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:4], ids=repr)
def test_an_ordinary_step_leaves_the_largest_weight_finite(client, optimizer):
    table, largest = client.table("items", 1, optimizer=optimizer), np.finfo(np.float32).max
    table.assign([7], [[largest]])
    with table.session() as session:
        session.commit([7], [[-1e14]], lr=1e3)
    assert table.pull(7) == largest


class Unchecked:
    """A table that takes every step, as one does when it replays its log."""

    def __init__(self, settings):
        self._replaying = Replaying("items", settings)
        self.store = self._replaying.store

    def step(self, keys, grads, lr):
        """Whether every weight and slot is finite afterwards."""
        self._replaying.step(keys, grads, lr)
        parts = list(parts_of(self.store))
        return all(np.isfinite(each).all() for p in parts for each in (p.values, p.slots))

    def digest(self):
        return "{:016x}{:016x}".format(*self.store.digest())


def draw_settings(rng, kind):
    def size():
        return float(10 ** rng.uniform(-37, rng.choice([0, 37])))

    options = {"eps": rng.choice([TINY, 1e-8, size()])}
    if kind in (sw.Adagrad, sw.GroupAdagrad) and rng.random() < 0.5:
        options = {"eps": 0, "initial_accumulator": size()}
    if kind in (sw.Adam, sw.AdamW, sw.GroupAdam):
        options["betas"] = tuple(rng.choice([0, 0.9, 1 - 1e-12], 2))
    if kind in (sw.GroupAdagrad, sw.GroupAdam):
        options |= {name: rng.choice([0, 0, size()]) for name in ("l1", "l2", "l21")}
    options |= {"weight_decay": rng.choice([0, size()]), "beta": rng.choice([0, size()])}
    optimizer = kind(1, **{name: options[name] for name in options.keys() & kind.__struct_fields__})
    return TableSettings(int(rng.choice([1, 8, 11])), optimizer, sw.Normal(size()))


@pytest.mark.parametrize("kind", [type(each) for each in OPTIMIZERS])
def test_exactly_the_steps_that_would_overflow_are_refused(client, kind):
    keys, refused = np.arange(3, dtype=np.uint64), 0
    for seed in range(250):
        rng = np.random.default_rng(seed)
        settings = draw_settings(rng, kind)
        table = client.table(
            "items", settings.dim, optimizer=settings.optimizer, initializer=settings.initializer
        )
        oracle, highest = Unchecked(settings), rng.choice([0, 12, 19.3, 38])
        with table.session() as session:
            for _ in range(8):
                sizes = 10 ** rng.uniform(-45, highest, (3, 1)) * rng.choice([-1, 0, 1], (3, 1))
                grads = (sizes * rng.random(settings.dim)).astype(np.float32)
                lr, want = 10 ** rng.uniform(-4, rng.choice([1, 38])), oracle.digest()
                if not oracle.step(keys, grads, lr):
                    with raises("not_finite"):
                        session.commit(keys, grads, lr)
                    refused += 1
                    break
                session.commit(keys, grads, lr)
                want = oracle.digest()
        assert table.digest() == want, seed
        client.drop("items")
    assert 20 < refused < 230


@pytest.mark.parametrize(
    ("optimizer", "slots"),
    [
        (sw.Adagrad(1), [-4]),
        (sw.Adagrad(1), [np.inf]),
        (sw.Adagrad(1, initial_accumulator=1, eps=0), [0]),
        (sw.RowwiseAdagrad(1), [-4]),
        (sw.Adam(1), [0, -4]),
        (sw.Adam(1), [3e38, 0]),
        (sw.GroupAdagrad(1, initial_accumulator=1e17), [1e17, 0, 1e17]),
    ],
    ids=repr,
)
def test_slots_from_a_checkpoint_count_too(client, tmp_path, optimizer, slots):
    settings = TableSettings(1, optimizer)
    store = NativeStorage(None).open("items", settings)
    store.assign(np.array([7], np.uint64), np.full((1, 1), 1e17, np.float32), True)
    [part] = parts_of(store)
    data = part.data[: -4 * len(slots)] + np.array(slots, np.float32).tobytes()
    restore(store, Part(part.layout, data))
    write_share(tmp_path / "saved", [StoredTable("items", settings, 0, store)])
    client.load(tmp_path / "saved")
    table = client.table("items")
    with table.session() as session:
        session.commit([8], [[1.0]])
        with raises("not_finite", "key 7"):
            session.commit([7], [[0.0]])
