"""A server that starts on its directory again has everything that it acknowledged."""

import shutil
from functools import partial

import numpy as np
import pytest

import stepwire as sw
from stepwire._disk._crc32c import crc32c
from stepwire.wire import Header, Kind, pack
from tests.server.journal import jobs
from tests.support.sites import PATIENCE, fresh_url, raises, until

TEN = partial(jobs.train, steps=10)


def names(data):
    return sorted(path.name for path in data.iterdir())


@pytest.mark.parametrize(
    "options", [{}, {"log_bytes": 1}, {"fsync": False}, {"fsync": False, "log_bytes": 1}], ids=str
)
def test_steps_assigns_and_deletes_survive(running, options):
    work = [TEN, jobs.edit, partial(jobs.train, steps=120), jobs.edit, TEN]
    for each in work:
        with running(**options) as client:
            each(client)
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(*work)


def test_compaction_keeps_the_directory_small(running, data):
    with running(log_bytes=1) as client:
        jobs.train(client, 300)
        until(lambda: len(names(data)) == 3)
    lock, log, state = names(data)
    assert (lock, log[4:]) == ("lock", state[6:])
    assert int(log[4:]) > 2
    assert sum(path.stat().st_size for path in data.rglob("*")) < 4 << 20  # Of 9 MB logged.


@pytest.mark.parametrize("log_bytes", [1, 1 << 30], ids=["compacted", "not compacted"])
def test_a_load_survives_and_so_do_the_steps_after_it(running, data, tmp_path, log_bytes):
    with sw.connect("local://") as other:
        jobs.train(other, 7)
        other.save(tmp_path / "saved")
    with running(log_bytes) as client:
        jobs.train(client, 3)
        client.load(tmp_path / "saved")
        client.checkpoint("seven")
        jobs.train(client, 2)
        client.restore("seven")
        jobs.train(client, 120)
    shutil.rmtree(tmp_path / "saved"), shutil.rmtree(data / "checkpoints")
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=127))


def test_open_sessions_carry_on_with_their_seats(running, data):
    one = np.ones((1, 1), np.float32)
    server = sw.Server(running.url, data_dir=data)
    with sw.connect(running.url, PATIENCE) as client:
        table = client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Zeros())
        replaced = table.session(0, 3, reduce="sum")
        first, second, early = (table.session(rank, 3, reduce="sum") for rank in range(3))
        early.close()
        first.submit([1], one), second.commit([1], one)
        pending = first.submit([1], 10 * one)
        server.close()
        with running():
            assert (second.commit([1], 100 * one), pending.wait()) == (1, 1)
            assert table.pull(1).tolist() == [-112]
            with raises("fenced"):
                replaced.commit([1], one)


def test_a_failed_session_keeps_its_cause(running, data):
    server = sw.Server(running.url, data_dir=data)
    with sw.connect(running.url, PATIENCE) as client:
        table = client.table("items", 1)
        survivor = table.session(0, 2)
        with pytest.raises(KeyError), table.session(1, 2):
            raise KeyError("the loader broke")
        server.close()
        with running(), raises("session_failed", "the loader broke"):
            survivor.commit([1], [[1.0]])


def test_a_raw_session_comes_back_failed_and_an_ended_one_is_remembered(running):
    def submit(session, step):
        return pack(Header(session=session, step=step, dim=1, rows=1), [5], [[1.0]])

    with running() as client:
        client.table("items", 1)
        client.exchange("items", submit(7, 0))
        client.exchange("items", pack(Header(session=7, dim=1, kind=Kind.CLOSE)))
        client.exchange("items", submit(8, 0))
    for _ in range(2):
        with running() as client:
            assert client.table("items").step == 2
            with raises("session_ended"):
                client.exchange("items", submit(7, 0))
            with raises("session_failed"):
                client.exchange("items", submit(8, 1))


def test_a_listing_does_not_run_on_across_a_restart(running, data):
    server = sw.Server(running.url, data_dir=data)
    with sw.connect(running.url, PATIENCE) as client:
        table = client.table("items", 1)
        table.assign(np.arange(100), np.ones((100, 1)))
        batches = table.batches(10)
        next(batches)
        server.close()
        with running(), raises("interrupted"):
            list(batches)


def test_shards_keep_their_places(tmp_path):
    urls = [fresh_url("shm") for _ in range(2)]
    for attempt in range(2):
        with (
            sw.Server(urls[0], data_dir=tmp_path / "a"),
            sw.Server(urls[1], data_dir=str(tmp_path / "b")),
        ):
            if attempt:
                with sw.connect(urls[::-1]) as client, raises("shard_mismatch"):
                    client.table("new", 1)
            with sw.connect(urls) as client:
                TEN(client)
                assert jobs.state(client) == jobs.undisturbed(*[TEN] * (1 + attempt))


def test_copies_that_an_operator_keeps_in_the_directory_stay(running, data):
    with running() as client:
        jobs.train(client, 10)
        before = jobs.state(client)
    names = ["log-0000000001.bak", "state-0000000001.tar.gz", ".log-0000000002"]
    for name in names:
        (data / name).write_text("mine")
    with running(log_bytes=1) as client:
        assert jobs.state(client) == before
        jobs.train(client, 100)
        until(lambda: not (data / "log-0000000001").exists())
    assert [(data / name).read_text() for name in names] == ["mine"] * 3


def test_two_servers_cannot_share_a_directory(running, data):
    with running() as client:
        with raises("data_dir_in_use", "data dir é"):
            sw.Server(fresh_url("shm"), data_dir=data)
        TEN(client)
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(TEN)


def test_too_little_memory_for_the_log_changes_nothing(running):
    with running() as client:
        TEN(client)
    with raises("out_of_memory", "max_memory"), running(max_memory=1000):
        pass
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(TEN)


def test_settings_that_make_no_sense_are_refused(tmp_path):
    with pytest.raises(ValueError, match="fsync needs a data_dir"):
        sw.Server(fresh_url("shm"), fsync=True)
    with pytest.raises(ValueError, match="accept_loss needs"):
        sw.Server(fresh_url("shm"), accept_loss=True)
    with pytest.raises(ValueError, match="native table"):
        sw.Server(fresh_url("shm"), data_dir=tmp_path, store=object())
    (tmp_path / "file").touch()
    with raises("file_error", "data directory"):
        sw.Server(fresh_url("shm"), data_dir=tmp_path / "file")


def test_the_checksum_is_crc32c():
    assert crc32c(0, b"123456789") == 0xE3069283
    data = np.random.default_rng(0).bytes(7000)  # Past two rounds of the three lanes.
    assert all(crc32c(n, data[:n]) == crc32c(n, data[:n], portable=True) for n in range(7000))
