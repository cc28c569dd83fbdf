"""The table of the C interface has the bits of a served one."""

import contextlib
import hashlib
from ctypes import byref, c_uint64

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits, batch
from tests.library import c
from tests.support.sites import in_thread, raises

DIM, KEYS = 5, np.arange(60, dtype=np.uint64)
OPTIMIZERS = {
    "SGD": sw.SGD,
    "ADAGRAD": sw.Adagrad,
    "ROWWISE_ADAGRAD": sw.RowwiseAdagrad,
    "ADAM": sw.Adam,
    "ADAM_LATE_EPS": lambda lr: sw.Adam(lr, late_eps=True),
    "GROUP_ADAGRAD": sw.GroupAdagrad,
    "GROUP_ADAM": sw.GroupAdam,
    "ADAMW": sw.AdamW,
    "FTRL": sw.Ftrl,
}


@contextlib.contextmanager
def created(optimizer="SGD", /, name="items", **fields):
    options = c.options("table")
    c.table_defaults(DIM, c.CONSTANTS[optimizer], byref(options))
    for field, value in fields.items():
        assert hasattr(options, field)
        setattr(options, field, value)
    table = c.result(c.table_create, name.encode(), byref(options))
    try:
        yield table
    finally:
        c.table_destroy(table)


def pull(table, keys=KEYS, initial=True):
    c.table_pull(table, keys, len(keys), initial, rows := np.empty((len(keys), DIM), np.float32))
    return rows


def apply(table, keys, grads):
    c.table_apply(table, np.array(keys, np.uint64), len(keys), np.asarray(grads, np.float32), 0.1)


def assert_trains_like(table, served):
    with served.session() as session:
        for step in range(12):
            keys, grads = batch(0, step, DIM, rows=[40, 1, 0][step % 3])
            untouched = grads.copy()
            apply(table, keys, grads)
            assert_same_bits(grads, untouched)
            session.commit(keys, grads, lr=0.1)
    assert c.digest(table) == served.digest()
    rows = np.arange(10 * DIM, dtype=np.float32).reshape(10, DIM)
    for replace in (False, True):
        c.table_assign(table, KEYS[45:55] % 53, 10, rows + replace, replace)
        served.assign(KEYS[45:55] % 53, rows + replace, replace=replace)
        assert c.digest(table) == served.digest()
    c.table_delete(table, KEYS[::2].copy(), 30)
    served.delete(KEYS[::2])
    assert c.digest(table) == served.digest()
    assert c.result(c.table_rows, table, kind=c_uint64) == len(served)
    assert_same_bits(pull(table), served.pull(KEYS, missing="initial"))
    assert_same_bits(pull(table, initial=False), served.pull(KEYS, missing="zeros"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_with_its_defaults(client, optimizer):
    with created(optimizer) as table:
        assert_trains_like(table, client.table("items", DIM, optimizer=OPTIMIZERS[optimizer](0.1)))


@pytest.mark.parametrize(
    ("optimizer", "fields", "settings"),
    [
        (
            "GROUP_ADAM",
            {"beta1": 0.5, "beta2": 0.75, "eps": 0.01, "l1": 0.01, "l2": 0.02, "l21": 0.03},
            {"optimizer": sw.GroupAdam(0.1, (0.5, 0.75), 0.01, 0.01, 0.02, 0.03)},
        ),
        ("SGD", {"weight_decay": 0.5}, {"optimizer": sw.SGD(0.1, 0.5)}),
        ("FTRL", {"l1": 0.1, "l2": 2, "eps": 0}, {"optimizer": sw.Ftrl(0.1, 0.1, 2, 0)}),
        ("ADAGRAD", {"initial_accumulator": 0.1, "eps": 0}, {"optimizer": sw.Adagrad(0.1, 0.1, 0)}),
        ("SGD", {"initializer": 0, "value": 0.3}, {"initializer": sw.Constant(0.3)}),
        (
            "SGD",
            {"initializer": 1, "low": -0.1, "high": 2, "seed": 7},
            {"initializer": sw.Uniform(-0.1, 2, 7)},
        ),
        ("SGD", {"std": 3, "seed": 2**64 - 1}, {"initializer": sw.Normal(3, 2**64 - 1)}),
        (
            "SGD",
            {"min_count": 3, "evict_after": 4},
            {"admission": sw.MinCount(3), "evict_after": 4},
        ),
        ("SGD", {"probability": 0.3, "probability_seed": 5}, {"admission": sw.Probability(0.3, 5)}),
    ],
)
def test_every_option(client, optimizer, fields, settings):
    with created(optimizer, "tâble", **fields) as table:
        assert_trains_like(table, client.table("tâble", DIM, **settings))


@pytest.mark.parametrize(
    ("optimizer", "fields", "says"),
    [
        ("SGD", {"dim": 0}, "dim must be from 1 to 65536, not 0"),
        ("SGD", {"optimizer": 9}, "optimizer must be from 0 to 8"),
        ("SGD", {"initializer": 3}, "initializer must be"),
        ("SGD", {"initial_accumulator": 1}, "has no initial_accumulator"),
        ("ADAM", {"l1": 1}, "has no l1"),
        ("ADAM", {"beta2": 1}, "beta2 must be"),
        ("ADAGRAD", {"eps": 0}, "eps must be"),
        ("SGD", {"std": np.nan}, "std must be .* not nan"),
        ("SGD", {"initializer": 1, "low": 1}, "high - low"),
        ("SGD", {"evict_after": 2**31}, "evict_after"),
        ("SGD", {"min_count": 2, "probability": 0.5}, "only one"),
        ("SGD", {"name": ""}, "1 to 255 characters, not 0"),
        ("SGD", {"name": "é" * 256}, "not 256"),
    ],
)
def test_wrong_options(optimizer, fields, says):
    with raises("bad_argument", says), created(optimizer, **fields):
        pass


def test_a_refused_change_changes_nothing():
    ones = np.ones((2, DIM), np.float32)
    with created("ADAM", max_memory=1 << 20) as table, created("ADAM") as twin:
        for each in (table, twin):
            apply(each, [1, 2], ones)
        for keys, grads, says in [
            ([1, 3], ones * [[1], [np.inf]], "key 3 has a NaN"),
            ([3, 3], ones * 3e38, "key 3 add up"),
            ([3, 1], ones * 2e30, "slots of key 3"),
        ]:
            with raises("not_finite", f"table 'items': .*{says}"):
                apply(table, keys, grads)
        with raises("not_finite", "key 0 "):
            c.table_assign(table, KEYS, 2, ones * np.float32("nan"), True)
        many, rows = np.arange(100_000, dtype=np.uint64), np.ones((100_000, DIM), np.float32)
        with raises("out_of_memory", "max_memory is 1,048,576"):
            apply(table, many, rows)
        with raises("out_of_memory"):
            c.table_assign(table, many, len(many), rows, True)
        for each in (table, twin):
            apply(each, [1, 3], ones)  # Adam would show a refused step that had been counted.
        assert c.digest(table) == c.digest(twin)


def test_threads_take_turns():
    def work():
        for _ in range(200):
            c.table_apply(table, KEYS, len(KEYS), np.ones((len(KEYS), DIM), np.float32), 1)
            assert len(np.unique(pull(table))) == 1

    with created(initializer=0) as table:
        for worker in [in_thread(work) for _ in range(3)]:
            worker.result()
        assert (pull(table) == -600).all()


@pytest.mark.parametrize("length", [1, 125, 126, 127, 254, 255])
def test_a_seed_is_the_standard_blake2b_of_any_name(client, length):
    """The keys that a chance admits follow from the seed, as in docs/internals/formats.md."""
    name = "n" * length
    seed = int.from_bytes(hashlib.blake2b(f"0:{name}".encode(), digest_size=8).digest(), "little")
    table = client.table(name, 1, admission=sw.Probability(0.5))
    keys = np.arange(64, dtype=np.uint64)
    with table.session() as session:
        session.commit(keys, np.ones((64, 1), np.float32))
    golden = np.uint64(0x9E3779B97F4A7C15)
    draws = mix64(mix64(mix64(keys + golden) ^ np.uint64(seed)) + golden)
    assert ((table.pull(keys, missing="zeros")[:, 0] != 0) == (draws < 2**63)).all()


def mix64(x):
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
