"""Sessions on several tables, and pulls of several with no session."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import batch
from tests.client.shards import KEYS, Shards, die, grads, totals
from tests.support.sites import in_thread, raises, until
from tests.support.stores import DurableStore

SETTINGS = {
    "users": {"dim": 3, "optimizer": sw.Adam(0.1), "evict_after": 3},
    "items": {"dim": 17, "optimizer": sw.GroupAdagrad(0.1, l21=0.01), "admission": sw.MinCount(2)},
    "flags": {"dim": 1, "optimizer": sw.SGD(0.5), "partition": "mod"},
}
MODES = [sw.Sync(), sw.Async(merge=3), sw.HalfAsync(1), sw.Geo(every=2)]


def model(client):
    tables = [client.table(name, **settings) for name, settings in SETTINGS.items()]
    return [*tables, client.dense("tower", np.ones((3, 700)), optimizer=sw.Adagrad(0.1))]


def counters(shards, names="ab"):
    client = shards.connect()
    return client, [shards.table(client, name) for name in names]


def train_together(client, rank, world):
    with client.session(model(client)[:: 1 - 2 * rank], rank, world) as session:
        for step in range(6):
            drawn = {name: batch(rank, step, each["dim"]) for name, each in SETTINGS.items()}
            rows = session.pull({"tower": None} | {name: drawn[name][0] for name in drawn})
            batches = {name: (keys, rows[name] + noise) for name, (keys, noise) in drawn.items()}
            assert (
                session.commit(batches | {"tower": rows["tower"] + rank}, {"flags": 0.25}) == step
            )


def train_apart(client, rank, world):
    *tables, tower = model(client)
    for table in tables:
        with table.session(rank, world) as session:
            for step in range(6):
                keys, noise = batch(rank, step, table.dim)
                rate = 0.25 if table.name == "flags" else None
                session.commit(keys, session.pull(keys) + noise, rate)
    with tower.session(rank, world) as session:
        for _ in range(6):
            session.commit(session.pull() + rank)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("chunk_bytes", [4200, 1 << 18])
def test_one_session_gives_the_bits_of_one_for_each_table(count, chunk_bytes):
    digests = []
    for train in (train_together, train_apart):
        with Shards(count, chunk_bytes=chunk_bytes) as shards:
            for rank in [in_thread(train, shards.connect(), rank, 2) for rank in range(2)]:
                rank.result()
            digests.append([(each.step, each.digest()) for each in model(shards.connect())])
    assert digests[0] == digests[1]


@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_every_mode_trains_tables_and_dense_parameters(shards, mode):
    client, tables = counters(shards)
    tower = client.dense("tower", np.zeros((2, 3)), optimizer=sw.SGD(1))
    with client.session([*tables, tower], mode=mode) as session:
        for step in range(5):
            batches = {"a": (KEYS, grads(1)), "tower": -np.ones((2, 3))}
            session.submit(batches | ({"b": (KEYS, grads(10))} if step % 2 else {}))
        session.flush()
        out = {"a": np.empty((len(KEYS), 2), np.float32), "tower": np.empty((2, 3), np.float32)}
        rows = session.prefetch({"a": KEYS, "b": KEYS, "tower": None}, out).wait()
        assert all(rows[name] is out[name] for name in out)
        assert {name: totals(each) for name, each in rows.items()} == {
            "a": {5},
            "b": {20},
            "tower": {5},
        }
        assert session.step == 5


def test_a_step_on_more_tables_than_a_chunk_can_list(client):
    tables = [
        client.table(f"t{n}", 1, optimizer=sw.SGD(1), initializer=sw.Zeros()) for n in range(1100)
    ]
    with client.session(tables) as session:
        session.commit({table.name: ([n], [[-n]]) for n, table in enumerate(tables)})
        rows = session.pull({table.name: [n] for n, table in enumerate(tables)})
    assert [each.item() for each in rows.values()] == list(range(1100))


def test_a_table_that_every_rank_leaves_out_moves_only_its_clock(shards, tmp_path):
    def train(name, gaps):
        users = client.table(name, **SETTINGS["users"], initializer=sw.Constant(1))
        with client.session([users]) as session:
            for _ in range(2):
                session.commit({name: (KEYS, np.ones((len(KEYS), 3)))})
                for _ in range(gaps):
                    session.commit({})
            session.commit({name: (KEYS[:9], np.ones((9, 3)))})
        return users

    client = shards.connect()
    steady, rested = train("steady", 0), train("rested", 5)
    assert (steady.step, rested.step) == (3, 13)
    assert (len(rested), rested.digest()) == (len(KEYS), steady.digest())
    client.save(tmp_path)
    with sw.connect("local://") as other:
        other.load(tmp_path)
        for table in (steady, loaded := other.table("rested")):
            with table.session() as session:
                session.commit(KEYS[:5], np.ones((5, 3)))
        assert (loaded.step, loaded.digest()) == (14, steady.digest())


def test_a_table_that_one_rank_gives_with_no_keys_takes_an_empty_step(shards):
    client = shards.connect()
    table = client.table("users", 2, evict_after=1)
    table.assign(KEYS, grads(1))
    ranks = [client.session([table], rank, 2) for rank in range(2)]
    for given, rows_left in ({}, len(KEYS)), ({"users": ([], np.empty((0, 2)))}, 0):
        ranks[0].submit({})
        ranks[1].commit(given)
        assert len(table) == rows_left


def test_a_new_table_joins_a_trained_model_at_its_step(shards):
    client, (old, new) = counters(shards)
    with old.session() as session:
        for _ in range(3):
            session.commit(KEYS, grads(1))
    with client.session([old, new]) as session:
        assert session.commit({"a": (KEYS, grads(1)), "b": (KEYS, grads(1))}) == 3
    assert [(each.step, totals(each)) for each in (old, new)] == [(4, {4}), (4, {1})]


def test_a_stated_step_is_a_repeat_for_the_tables_that_have_it(shards):
    client, tables = counters(shards)
    with tables[0].session() as session:
        session.commit(KEYS, grads(1))
    with client.session(tables, step=0) as session:
        session.commit({"a": (KEYS, grads(1)), "b": (KEYS, grads(1))})
    assert [(each.step, totals(each)) for each in tables] == [(1, {1})] * 2


GOOD = {"a": (KEYS, grads(1))}


@pytest.mark.parametrize("mode", MODES, ids=repr)
@pytest.mark.parametrize(
    ("batches", "lr", "words"),
    [
        (GOOD | {"c": (KEYS, grads(1))}, None, "'c' names none of the session's tables"),
        (GOOD | {"b": (KEYS, grads(1)[1:])}, None, "table 'b'.*shape"),
        (GOOD | {"b": (KEYS / 2, grads(1))}, None, "table 'b'.*integers"),
        (GOOD | {"b": (KEYS, grads(np.nan))}, None, "table 'b'.*not_finite"),
        (GOOD | {"b": grads(1)}, None, "table 'b'.*pair"),
        (GOOD | {"tower": ([0], [[1.0, 1.0, 1.0]])}, None, "table 'tower'.*gradient alone"),
        (GOOD, {"c": 0.1}, "'c' names none"),
        (GOOD, {"b": -1}, r"lr\['b'\]"),
        ([(KEYS, grads(1))], None, "dict by table name"),
    ],
)
def test_one_mistake_among_good_arrays_sends_nothing(client, mode, batches, lr, words):
    tables = [client.table(n, 2, optimizer=sw.SGD(1), initializer=sw.Zeros()) for n in "ab"]
    with client.session([*tables, client.dense("tower", np.ones(3))], mode=mode) as session:
        with pytest.raises((ValueError, TypeError, sw.StepwireError), match=words):
            session.commit(batches, lr)
        assert session.commit(GOOD) == 0
    assert totals(tables[0]) == {1}


def test_mistakes_in_the_list_of_tables(client):
    table = client.table("a", 2)
    with sw.connect("local://") as other:
        for tables, words in [
            ([table, client.table("a")], "given twice"),
            ([], "at least one"),
            (["a"], "client.table"),
            (table, "a list of tables"),
            ([other.table("b", 2)], "another client"),
        ]:
            with pytest.raises((ValueError, TypeError), match=words):
                client.session(tables)
    assert client.stats()[0]["tables"][0]["session"] is None


def test_ranks_must_give_the_same_tables(shards):
    client, tables = counters(shards, "abc")
    client.session(tables[:2], 0, 2)
    for theirs in (tables, tables[1:], tables[:1], tables[1:2]):
        with raises("config_mismatch", "same tables"):
            client.session(theirs, 1, 2)


def test_a_pull_with_no_session_reads_many_tables(shards):
    client, (first, second) = counters(shards)
    first.assign(KEYS, grads(-1))
    wide = client.table("wide", 5, initializer=sw.Constant(3))
    client.dense("tower", [[1.0, 2.0]])
    out = np.empty((2, 1, 5), np.float32)
    keys = {"a": KEYS, "b": [], "wide": [["x"], ["y"]], "tower": None}
    rows = shards.connect().pull(keys, {"wide": out}, missing="zeros")
    assert (totals(rows["a"]), rows["b"].shape, totals(out)) == ({1}, (0, 2), {0})
    assert rows["tower"].tolist() == [[1, 2]]
    assert totals(client.pull({"wide": [1]})["wide"]) == {3}
    assert (client.pull({}), len(second), len(wide)) == ({}, 0, 0)
    with raises("unknown_table", "'c'"):
        client.pull({"a": KEYS, "c": KEYS})


def test_a_pull_finds_a_table_that_has_been_made_anew(shards):
    client, _ = counters(shards)
    client.pull({"a": KEYS})
    other = shards.connect()
    other.drop("a")
    other.table("a", 7)
    with raises("state_lost"):
        client.pull({"a": KEYS})
    assert client.pull({"a": KEYS})["a"].shape == (len(KEYS), 7)


def test_saves_during_training_hold_every_table_at_one_step(shards, tmp_path):
    client, tables = counters(shards, "abc")
    saver, steps = shards.connect(), set()

    def train():
        with client.session(tables) as session:
            while len(steps) < 12:
                session.commit({table.name: (KEYS, grads(1)) for table in tables})

    training = in_thread(train)
    while len(steps) < 12 and not training.done():
        saver.save(tmp_path)
        with sw.connect("local://") as reader:
            reader.load(tmp_path)
            [(step, total)] = {(t.step, *totals(t)) for t in map(reader.table, "abc")}
            assert step == total
            steps.add(step)
    training.result()


def test_a_plug_in_store_gets_an_empty_step_for_a_skip():
    store = DurableStore()
    with sw.Server("tcp://127.0.0.1:0", store=store) as server, sw.connect(server.urls) as client:
        with client.session([client.table(n, 2, optimizer=sw.SGD(1)) for n in "ab"]) as session:
            session.commit(GOOD)
            assert totals(session.pull({"a": KEYS})["a"]) == {1}
        assert (store.clocks, store.rows["b"]) == ({"a": 1, "b": 1}, {})


def test_a_rank_that_has_gone_is_named_long_before_the_timeout(shards, caplog):
    (client, tables), (lost, theirs) = counters(shards), counters(shards)
    session = client.session(tables, 0, 2)
    lost.session(theirs, 1, 2)
    lost.close()
    committing = in_thread(session.commit, GOOD)
    until(lambda: "rank 0 is waiting for step 0, and rank 1 has lost the connection" in caplog.text)
    for shard in client.stats():
        assert [table["session"]["disconnected"] for table in shard["tables"]] == [[1], [1]]
    successor, theirs = counters(shards)
    assert successor.session(theirs, 1, 2).commit({}) == committing.result() == 0


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async(staleness=0)], ids=repr)
def test_rank_timeout_fails_the_session_of_a_rank_that_stays_away(shards, mode):
    (client, tables), (lost, theirs) = counters(shards), counters(shards)
    session = client.session(tables, 0, 2, mode=mode, rank_timeout=0.05)
    lost.session(theirs, 1, 2, mode=mode, rank_timeout=0.05)
    die(lost)
    with raises("session_failed", "rank 1 has been gone for 0.05 s"):
        session.commit(GOOD)
        session.pull({"a": KEYS})


def test_rank_timeout_spares_a_rank_that_is_slow_or_has_closed(shards):
    (client, tables), (other, theirs) = counters(shards), counters(shards)
    session = client.session(tables, 0, 2, rank_timeout=0.01)
    slow = other.session(theirs, 1, 2, rank_timeout=0.01)
    pending = session.submit(GOOD)
    with raises("timeout", "rank 1"):
        pending.wait(0.1)
    slow.close()
    other.close()
    assert pending.wait() == 0
    until(lambda: session.commit(GOOD) > 10)  # It pauses for longer than the limit.
