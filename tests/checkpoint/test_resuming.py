"""A job that is saved, loaded and carried on has the same bits as one that never stopped."""

import re
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.checkpoint.support import has_no_leftovers, items, manifest, state, train
from tests.support.sites import RankProcess, ServerProcess, fresh_url, raises

OPTIMIZERS = [
    sw.SGD(0.1),
    sw.Adagrad(0.1, initial_accumulator=0.1),
    sw.RowwiseAdagrad(0.1),
    sw.Adam(0.05),
    sw.GroupAdagrad(0.1, l1=0.01, l21=0.5),
    sw.GroupAdam(0.05, l2=0.1, l21=0.2),
]


def every_optimizer(client):
    tables = [items(client, each, type(each).__name__) for each in OPTIMIZERS]
    return [
        *tables,
        items(client, name="drawn", admission=sw.Probability(0.5), partition="mod"),
        items(client, name="plain", admission=None, evict_after=None),
    ]


def load_and_finish(client, path):
    client.load(path)
    return [state(train(table, 100)) for table in every_optimizer(client)]


@pytest.mark.parametrize("kind", ["save", "checkpoint"])
def test_50_steps_and_50_more_in_other_processes_on_other_shards(servers, tmp_path, kind):
    unbroken = [state(train(table, 100)) for table in every_optimizer(servers.client())]
    assert len(set(unbroken)) == len(unbroken)
    client = servers.client(3)
    for table in every_optimizer(client):
        train(table, 50)
    if kind == "save":
        client.save(path := tmp_path / "half")
    else:
        client.checkpoint("half")
        path = servers.shares(client, "half")[::-1]
    urls = [servers.enter_context(ServerProcess(fresh_url(s))).url for s in ("tcp", "shm")]
    rank = RankProcess(urls, load_and_finish, path)
    servers.callback(rank.close)
    assert rank.result() == unbroken


def test_on_every_transport(site, tmp_path):
    client = site.connect()
    table = train(items(client), 20)
    client.save(tmp_path)
    later = state(train(table, 40))
    client.load(tmp_path)
    assert (table.step, state(train(table, 40))) == (20, later)


@pytest.mark.parametrize("shards", [1, 3])
def test_restore_undoes_what_came_after_the_checkpoint(servers, shards):
    client = servers.client(shards)
    table = train(items(client), 5)
    client.checkpoint("latest")
    saved = state(train(table, 30))
    client.checkpoint("latest")
    later, other = state(train(table, 60)), train(items(client, name="other"), 3)
    client.restore("latest")
    assert (state(table), other.step) == (saved, 3)
    assert state(train(table, 60)) == later
    assert all(map(has_no_leftovers, servers.shares(client, "latest")))


def test_rows_expire_at_the_step_that_they_would_have(servers, tmp_path):
    def sizes(table):
        with table.session() as session:
            return [(session.commit([], np.empty((0, 4))), len(table)) for _ in range(13)]

    client, other = servers.client(2), servers.client()
    table = train(items(client), 30)
    client.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    wanted = sizes(table)
    assert sizes(other.table("items")) == wanted
    assert (len({size for _, size in wanted}), wanted[-1][1]) == (12, 0)


def test_dense_parameters(servers, tmp_path):
    def step(dense):
        with dense.session() as session:
            session.commit(np.cos(session.pull()))
        return dense.pull()

    client, other = servers.client(2), servers.client(3)
    dense = client.dense("layer", np.arange(3500.0).reshape(70, 50), optimizer=sw.Adam())
    step(dense)
    client.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    again = other.dense("layer", np.zeros((70, 50)), optimizer=sw.Adam())
    assert_same_bits(step(again), step(dense))
    assert (again.step, again.digest()) == (2, dense.digest())


@pytest.mark.parametrize("shards", [1, 2])
def test_parts_that_are_larger_than_the_servers_frames(servers, tmp_path, monkeypatch, shards):
    monkeypatch.undo()
    limits = sw.Limits(frame_bytes=1 << 16, chunk_bytes=1 << 16)
    client, other = servers.client(limits=limits), servers.client(shards, limits=limits)
    table, keys = items(client, evict_after=None), np.arange(60_000)
    table.assign(keys[:30_000], np.ones((30_000, 4)))
    client.save(tmp_path / "base")
    table.delete(keys[:9000])
    with table.session() as session:
        session.commit(keys[20_000:], np.ones((40_000, 4)))
    client.save(tmp_path / "delta", base=tmp_path / "base")
    parts = manifest(tmp_path / "delta")["tables"][0]["parts"]
    sizes = [sum(part[kind] for part in parts) for kind in ("rows", "counters", "deleted")]
    assert sizes == [10_000, 30_000, 9000]
    other.load(tmp_path / "delta")
    assert state(other.table("items")) == state(table)


def test_memory_does_not_grow_with_the_table(servers, tmp_path):
    def peak(pid):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10

    server = servers.enter_context(ServerProcess(fresh_url("shm")))
    table, rows = servers.connect(server.url).table("items", 1024), np.ones((1024, 1024), "f4")
    for start in range(0, 80 * 1024, 1024):  # 320 MiB.
        table.assign(np.arange(start, start + 1024), rows)
    before = peak(server.pid)
    rank = RankProcess(server.url, growth_while_saving_and_loading, tmp_path / "saved")
    servers.callback(rank.close)
    # The load has the new rows beside the old.
    assert rank.result() + peak(server.pid) - before - (320 << 20) < 256 << 20
    shutil.rmtree(tmp_path / "saved")


def growth_while_saving_and_loading(client, path):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    client.save(path)
    client.load(path)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before << 10


def test_the_widest_rows(servers, tmp_path):
    client, other = servers.client(), servers.client(2)
    table = client.table("wide", 65_536, optimizer=sw.GroupAdam())
    table.assign([0, 1, 2**64 - 1], np.ones((3, 65_536)))
    client.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    assert state(other.table("wide")) == state(table)
    with raises("limit_exceeded", "frame_bytes"):
        servers.client(limits=sw.Limits(frame_bytes=1 << 19)).load(tmp_path / "saved")


def test_a_load_mends_a_cluster_in_which_one_server_was_restarted(servers, tmp_path):
    url = fresh_url("shm")
    with sw.Server(url):
        client = servers.connect([*servers.start(), url])
        saved = state(train(items(client), 20))
        client.save(tmp_path / "saved")
    with sw.Server(url):
        client.load(tmp_path / "saved")
        assert state(client.table("items")) == saved


def test_a_listing_outlasts_a_load(servers, tmp_path):
    client = servers.client()
    table = client.table("items", 2)
    client.save(tmp_path / "empty")
    table.assign(np.arange(1000), np.ones((1000, 2)))
    listing = table.batches(1)
    next(listing)
    client.load(tmp_path / "empty")
    assert (len(table), len(list(listing))) == (0, 999)


def test_a_save_of_some_tables_has_only_those(client, tmp_path):
    for name in "ab":
        client.table(name, 1).assign([1], [[2.0]])
    with pytest.raises(sw.StepwireError, match="'c'"):
        client.save(tmp_path / "saved", tables=["a", "c"])
    client.save(tmp_path / "saved", tables=["a"])
    for name in "ab":
        client.table(name).assign([1], [[3.0]])
    client.load(tmp_path / "saved")
    assert [client.table(name).pull(1)[0] for name in "ab"] == [2, 3]
