"""`Table.alter` changes a trained table's settings on all shards or none."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc import _remote_table
from stepwire.server.shard._write_barrier import WriteBarrier
from tests.client.repairs.pair import Pair, batches, train
from tests.client.shards import KEYS, Shards, grads, totals
from tests.client.test_versions import dying_between_swaps, step
from tests.server.test_followers import await_copy, following
from tests.support.sites import fresh_url, in_thread, raises, until

OPTIMIZERS = [sw.SGD(0.5), sw.Adagrad(0.5, 0.25), sw.RowwiseAdagrad(0.5), sw.Adam(0.5)]


@pytest.mark.parametrize("before", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("after", OPTIMIZERS[:3], ids=repr)
def test_another_rule_starts_with_the_rows_and_fresh_slots(client, before, after):
    table, fresh = client.table("t", 2, optimizer=before), client.table("fresh", 2, optimizer=after)
    step(table, 3)
    fresh.assign(KEYS, table.pull(KEYS))
    table.alter(optimizer=sw.Ftrl(1))
    table.alter(optimizer=after)
    step(table, 2), step(fresh, 2)
    assert (table.optimizer, table.step, table.digest()) == (after, 2, fresh.digest())


def test_the_same_rule_keeps_its_slots_and_every_handle_takes_on_the_new_rate(shards, client):
    table = shards.connect().table("t", 2, optimizer=sw.Adam(0.1))
    other, plain = shards.connect().table("t"), client.table("t", 2, optimizer=sw.Adam(0.1))
    step(table), step(plain)
    table.alter(optimizer=sw.Adam(0.3), initializer=sw.Constant(7))
    assert other.pull(99).tolist() == [7, 7]
    step(other, 2)
    with plain.session() as session:
        session.commit(KEYS, grads(2), lr=0.3)
    assert table.digest() == plain.digest()
    with raises("config_mismatch", r"alter\(\)"):
        shards.connect().table("t", 2, optimizer=sw.Adam(0.1))


def test_another_setting_leaves_each_handles_own_rate_alone(shards):
    shards.table()
    options = {"optimizer": sw.SGD(0.25), "initializer": sw.Zeros()}
    own, other = (shards.connect().table("items", 2, **options) for _ in range(2))
    own.alter(evict_after=100)
    step(own), step(other)
    assert totals(own) == {0.5}


def test_an_old_handle_trains_its_geo_copies_by_the_new_rule(shards):
    table, other = shards.table(), shards.table()
    table.alter(optimizer=sw.Adagrad(0.5))
    step(other, 8, mode=sw.Geo(1))
    assert totals(table) == {0.5}


def test_an_old_handle_cannot_assign_slots_of_the_old_rule(shards):
    table = shards.connect().table("t", 2, optimizer=sw.Adam())
    shards.connect().table("t").alter(optimizer=sw.Adagrad(1))
    with raises("config_mismatch", "has been altered"):
        table.assign(KEYS, grads(1), slots=np.ones((len(KEYS), 4)))
    assert len(table) == 0


def test_a_new_evict_after_counts_from_now_and_the_same_one_goes_on(shards):
    def idle(steps):
        with table.session() as session:
            for _ in range(steps):
                session.commit([], np.ones((0, 2)))
        return len(table)

    step(table := shards.table())
    idle(5)
    table.alter(evict_after=3)
    assert idle(2) == len(KEYS)
    table.alter(evict_after=4)
    assert idle(3) == len(KEYS)
    table.alter(optimizer=sw.SGD(2), evict_after=4)
    assert idle(1) == 0
    step(table)
    table.alter(evict_after=None)
    assert idle(9) == len(KEYS)


@pytest.mark.parametrize(
    ("admission", "steps"), [(sw.MinCount(6), 3), (sw.MinCount(2), 1), (None, 1)], ids=repr
)
def test_keys_keep_their_counts_under_another_admission(shards, admission, steps):
    table = shards.connect().table("t", 2, admission=sw.MinCount(9), evict_after=20)
    for _ in range(3):
        step(table)
    table.alter(admission=admission)
    for _ in range(steps):
        assert len(table) == 0
        step(table)
    assert len(table) == len(KEYS)


def test_what_cannot_be_altered_changes_nothing(shards):
    step(table := shards.table())
    version = table.version
    with table.session(), raises("table_in_use", "then alter"):
        table.alter(evict_after=3)
    with pytest.raises(TypeError, match="optimizer must be"):
        table.alter(optimizer=None)
    with pytest.raises(ValueError, match="evict_after"):
        table.alter(evict_after=0)
    with raises("unsupported", "plug-in"):
        table.alter(optimizer=sw.StoreOptimizer("own", 1))
    table.alter(), table.alter(optimizer=sw.SGD(1))
    assert table.version == version


def test_a_shard_without_room_leaves_all_as_they_were():
    with (
        sw.Server(fresh_url("shm")) as roomy,
        sw.Server(fresh_url("shm"), max_memory=8 << 20) as tight,
        sw.connect(roomy.urls + tight.urls) as client,
    ):
        table = client.table("t", 64)
        table.assign(np.arange(20_000), np.ones((20_000, 64)))
        before = table.version, [shard["bytes"] for shard in client.stats()]
        with raises("out_of_memory") as caught:
            table.alter(optimizer=sw.Adam())
        assert "discard_old" not in caught.value.message
        assert (client.table("t").version, [shard["bytes"] for shard in client.stats()]) == before


@pytest.mark.parametrize("reached", [0, 1])
@pytest.mark.parametrize("use", ["table", "session", "pull", "save", "alter", "version"])
def test_whoever_meets_an_alter_that_was_cut_short_finishes_it(tmp_path, monkeypatch, use, reached):
    def expected(client):
        train(client, 0, 1)
        client.table("b").alter(optimizer=sw.Adam())

    monkeypatch.setattr(_remote_table, "_SWAP_SECONDS_MAX", 0)
    with Pair(tmp_path, fsync=False, token="w", read_token="r") as pair:
        monkeypatch.setenv("STEPWIRE_TOKEN", "w")
        train(client := pair.connect(), 0, 1)
        table = client.table("b")
        with dying_between_swaps(reached):
            pair.connect().table("b").alter(optimizer=sw.Adam())
        pair.restart(reached)
        with sw.connect(pair.urls, token="r") as reader, raises("half_altered", "finishes it"):
            reader.table("b")
        {
            "table": lambda: client.table("b", 3, optimizer=sw.Adam(), admission=sw.MinCount(2)),
            "session": lambda: table.session().close(),
            "version": lambda: table.version,
            "pull": lambda: table.pull(KEYS),
            "save": lambda: client.save(tmp_path / "saved"),
            "alter": lambda: table.alter(optimizer=sw.Adam()),
        }[use]()
        with sw.connect(pair.urls, token="r") as reader, sw.connect("local://") as plain:
            expected(plain)
            assert reader.table("b").digest() == plain.table("b").digest()


def test_it_undoes_a_partial_step_first_and_outlasts_restarts_and_saves(tmp_path):
    def altered(client):
        client.table("a").alter(optimizer=sw.Adagrad(0.1), evict_after=3)
        with client.session([client.table(name) for name in "ab"]) as session:
            session.commit(batches(2))
        return client.table("a").digest()

    with Pair(tmp_path, limits=sw.Limits(log_bytes=1)) as pair, sw.connect("local://") as plain:
        train(client := pair.connect(), 0), train(plain, 0)
        pair.die_between_shards(1)
        with raises("table_in_use", r"table\.abort"):
            altered(client)
        client.table("a").abort()
        assert altered(client) == (digest := altered(plain))
        version = client.table("a").version
        pair.restart(0), pair.restart(1)
        client.save(tmp_path / "saved")
        plain.load(tmp_path / "saved")
        for table in (client.table("a"), plain.table("a")):
            assert (table.digest(), table.version) == (digest, version)


def test_a_checkpoint_from_before_loads_after_the_alter_that_its_error_names(shards, tmp_path):
    step(table := shards.table(client := shards.connect()))
    client.save(tmp_path / "saved")
    table.alter(optimizer=sw.Adam())
    with raises("config_mismatch", r"table\.alter"):
        client.load(tmp_path / "saved")
    table.alter(optimizer=sw.SGD(1))
    client.load(tmp_path / "saved")
    assert totals(table) == {1}


def test_an_assign_during_an_alter_is_not_lost(monkeypatch):
    def conclude(transfer, op, real=Transfer.conclude):
        waiting.append(in_thread(other.assign, KEYS, grads(-5)))
        until(lambda: held)
        real(transfer, op)

    with Shards(1) as shards:
        table, other, waiting, held = shards.table(), shards.table(), [], []
        monkeypatch.setattr(Transfer, "conclude", conclude)
        postponed = WriteBarrier._postponed
        monkeypatch.setattr(WriteBarrier, "_postponed", lambda *a: held.append(1) or postponed(*a))
        table.alter(optimizer=sw.Adam())
        waiting[0].result()
        assert totals(table) == {5}


def test_followers_and_their_handles_follow_an_alter():
    with Shards(2) as shards, following(*shards.urls) as copy:
        step(table := shards.table())
        await_copy(copy, table)
        handle = copy.table("items")
        table.alter(initializer=sw.Constant(4), evict_after=2, optimizer=sw.Adam())
        until(lambda: handle.version == table.version)
        assert totals(handle.pull(KEYS + 100)) == {4}
        assert sum(len(keys) for keys, _ in handle.batches()) == len(KEYS)


def test_a_dense_parameter_changes_its_optimizer(client):
    dense = client.dense("w", np.zeros((3, 4)))
    with pytest.raises(ValueError, match="other rows"):
        dense.alter(optimizer=sw.RowwiseAdagrad(1))
    with pytest.raises(ValueError, match="only its optimizer"):
        client.table("w").alter(evict_after=1)
    version = dense.version
    dense.alter(optimizer=sw.Adagrad(0.5))
    assert dense.version != version
    with dense.session() as session:
        session.commit(np.full((3, 4), -8.0))
    assert totals(dense.pull()) == {0.5}
