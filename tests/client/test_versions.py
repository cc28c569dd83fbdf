"""Every change gives a new version, and nothing joins states that do not belong together."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import stepwire as sw
from stepwire.checkpoint._draft import Draft
from stepwire.checkpoint._transfer_messages import Rewind
from stepwire.client.checkpoints import _saving
from stepwire.client.checkpoints._transfer import Transfer
from stepwire.client.rpc import _remote_table
from stepwire.wire._codes import Op
from stepwire.wire._messages import Digest
from tests.client.repairs.pair import Pair, batches, state, tables, train
from tests.client.shards import KEYS, Shards, grads, totals
from tests.support.sites import PATIENCE, in_thread, raises


@contextlib.contextmanager
def dying_between_swaps(reached=0):
    """A load or an alter in this block tells only one shard to swap."""

    def conclude(transfer, op):
        transfer.has_concluded = True
        transfer.ask(op, [Digest(0, 0) if n == reached else None for n in range(transfer.shards)])
        raise KeyboardInterrupt

    with mock.patch.object(Transfer, "conclude", conclude), pytest.raises(KeyboardInterrupt):
        yield


def step(table, amount=1, **options):
    with table.session(**options) as session:
        session.commit(KEYS, grads(amount))


def test_every_change_gives_a_new_version_and_nothing_else_does(shards, tmp_path):
    table, other = shards.table(client := shards.connect()), shards.table(client, "other")
    seen = [table.version, other.version]

    def level():
        for _ in range(9):
            step(other)
        client.session([table, other]).close()

    for change in (
        lambda: step(table),
        lambda: step(table, 0),
        lambda: table.assign([1], [[1, 2]]),
        lambda: table.assign([1], [[1, 2]]),
        lambda: table.delete([1]),
        lambda: step(table, mode=sw.Async()),
        lambda: step(table, mode=sw.Geo(1)),
        lambda: table.alter(evict_after=50),
        level,
    ):
        change()
        version = table.version
        assert version not in seen
        seen.append(version)
        table.pull(KEYS), table.digest(), table.session().close(), client.save(tmp_path / "saved")
        assert shards.connect().table("items").version == version
    client.drop("items")
    assert shards.table(client).version not in seen


def test_a_load_takes_on_the_version_on_any_number_of_shards(shards, tmp_path):
    table = shards.table(client := shards.connect())
    step(table), table.assign([1, 2, 3], np.ones((3, 2)))
    client.save(tmp_path / "full")
    step(table)
    client.save(tmp_path / "delta", base=tmp_path / "full")
    version, after = table.version, set()
    with Shards(2) as others:
        for loader in (client, others.connect(), client):
            loader.load(tmp_path / "delta")
            loaded = loader.table("items")
            assert loaded.version == version
            step(loaded)
            after.add(loaded.version)
    assert len(after) == 3  # Another batch may have been trained each time.


def test_restarts_compactions_and_shares_keep_the_version_and_an_undo_takes_it_back(tmp_path):
    def versions():
        return [table.version for table in tables(client)]

    with Pair(tmp_path, limits=sw.Limits(log_bytes=1)) as pair:
        train(client := pair.connect(), 0, 1)
        tables(client)[0].delete([20, 21])
        client.checkpoint("shares")
        before = versions()
        pair.die_between_shards(2)
        pair.restart(0)
        assert versions() == before  # The step is on one shard alone, and does not count.
        train(client)
        assert versions() == before
        train(client, 3)
        assert not {*versions()} & {*before}
        client.restore("shares")
        pair.restart(1)
        assert versions() == before
    with sw.connect("local://") as client:
        client.load([folder / "checkpoints/shares" for folder in pair.folders])
        assert versions() == before


@pytest.mark.parametrize("mode", [sw.Sync(), sw.Async()], ids=["sync", "async"])
@pytest.mark.parametrize("read", ["save", "checkpoint", "digest", "batches"])
def test_a_late_request_does_not_join_an_undone_batch_to_its_successor(
    tmp_path, monkeypatch, read, mode
):
    def ask(transfer, op, messages=None, table_ids=None, real=Transfer.ask):
        if op == Op.SAVE and not asked:
            asked.append(op)
            first = real(transfer, op, [messages[0], None], table_ids).reply(0)
            real(transfer, Op.REWIND, [Rewind([]), None])  # As when the hold has run out.
            with trainer.session(tables(trainer), mode=mode) as session:
                session.commit(batches(7))
            second = real(transfer, op, [None, messages[1]], table_ids).reply(1)
            return SimpleNamespace(reply=[first, second].__getitem__)
        return real(transfer, op, messages, table_ids)

    with Pair(tmp_path) as pair:
        train(trainer := pair.connect(), 0)
        pair.die_between_shards(1)
        asked, reader = [], pair.connect()
        table = reader.table("a")
        monkeypatch.setattr(Transfer, "ask", ask)
        if read == "digest":
            assert table.digest() == table.digest()
        elif read == "batches":
            keys = [sorted(np.concatenate([k for k, _ in table.batches()])) for _ in range(2)]
            assert keys[0] == keys[1]
        else:
            reader.save(tmp_path / "saved") if read == "save" else reader.checkpoint("saved")
            shares = [folder / "checkpoints/saved" for folder in pair.folders]
            with sw.connect("local://") as loader:
                loader.load(tmp_path / "saved" if read == "save" else shares)
                assert state(loader) == state(trainer)
        assert asked


@pytest.mark.parametrize("reached", [0, 1])
def test_an_old_handle_neither_reads_nor_trains_a_half_loaded_table(tmp_path, monkeypatch, reached):
    monkeypatch.setattr(_remote_table, "_SWAP_SECONDS_MAX", 0)
    with Shards(2) as shards:
        table = shards.table(client := shards.connect())
        table.assign(KEYS, grads(-1))
        client.save(tmp_path / "saved")
        table.assign(KEYS, grads(-9))
        assert totals(client.pull({"items": KEYS})["items"]) == {9}
        with dying_between_swaps(reached):
            shards.connect().load(tmp_path / "saved")
        for use in (
            lambda: table.pull(KEYS),
            lambda: client.pull({"items": KEYS}),
            table.session,
            lambda: table.session(mode=sw.Async()),
            table.digest,
            lambda: next(table.batches()),
            lambda: table.version,
            lambda: table.alter(evict_after=3),
            lambda: client.save(tmp_path / "other"),
        ):
            with raises("half_loaded", "load it again"):
                use()
        shards.connect().load(tmp_path / "saved")
        assert totals(table) == totals(client.pull({"items": KEYS})["items"]) == {1}
        step(table)
        assert totals(table) == {2}


@pytest.mark.parametrize("way_out", ["drop", "save"])
def test_a_rollback_to_a_checkpoint_that_lacks_a_newer_table_skips_no_batch(
    shards, tmp_path, way_out
):
    def go_on(names, until):
        with client.session([shards.table(client, name) for name in names]) as session:
            for _ in range(session.step, until):
                session.commit(dict.fromkeys(names, (KEYS, grads(1))))
            return session.step

    client = shards.connect()
    go_on(["old"], 2)
    client.save(tmp_path / "2")
    go_on(["old", "new"], 5)
    client.load(tmp_path / "2")
    with raises("step_mismatch", r"'old' was loaded, and is at step 2.*client.drop\('new'\)"):
        go_on(["old", "new"], 6)
    assert client.table("old").step == 2
    if way_out == "drop":
        client.drop("new")
    else:
        client.save(tmp_path / "both"), client.load(tmp_path / "both")
    assert go_on(["old", "new"], 6) == 6
    assert totals(client.table("old")) == {6 if way_out == "drop" else 3}


def test_a_given_step_is_refused_on_shards_that_asynchronous_steps_have_left_apart(tmp_path):
    with Pair(tmp_path) as pair:
        tables(client := pair.connect())
        pair.die_between_shards(0, mode=sw.HalfAsync(1))
        with raises("step_mismatch", "leave out step="):
            client.session(tables(client), step=0)
        assert train(client, 1) == [1]


@pytest.mark.parametrize("hasty", [False, True])
def test_a_delta_waits_for_the_save_that_is_replacing_its_base(tmp_path, monkeypatch, hasty):
    def seal(draft, manifest, real=Draft.seal):
        if manifest.base is None:
            assert go_on.wait(PATIENCE)
        real(draft, manifest)

    def is_being_written(path, real=_saving.is_being_written):
        if (found := real(path)) and not hasty:
            go_on.set()
        return found

    with Shards(1) as shards, sw.connect(shards.urls, 0.2 if hasty else PATIENCE) as other:
        table, go_on = shards.table(client := shards.connect()), threading.Event()
        client.save(tmp_path / "full")
        step(table)
        monkeypatch.setattr(Draft, "seal", seal)
        monkeypatch.setattr(_saving, "is_being_written", is_being_written)
        pending = client.save(tmp_path / "full", wait=False)
        step(table)
        with raises("file_error", "still writing") if hasty else contextlib.nullcontext():
            other.save(tmp_path / "delta", base=tmp_path / "full")
        go_on.set(), pending.wait()
        client.load(tmp_path / ("full" if hasty else "delta"))
        assert totals(table) == {1 if hasty else 2}


def test_a_delta_starts_afresh_if_its_base_is_replaced_before_its_step_is_fixed(
    tmp_path, monkeypatch, shards
):
    def take_snapshots(*arguments, **options):
        monkeypatch.undo()
        step(table)
        in_thread(shards.connect().save, tmp_path / "full").result()
        return _saving.take_snapshots(*arguments, **options)

    table = shards.table(client := shards.connect())
    client.save(tmp_path / "full")
    monkeypatch.setattr(_saving, "take_snapshots", take_snapshots)
    client.save(tmp_path / "delta", base=tmp_path / "full")
    client.load(tmp_path / "delta")
    assert totals(table) == {1}
