"""Bad files, names and moments: each is a clear error, and the last good state stays whole."""

import json
import resource
import shutil

import numpy as np
import pytest

import stepwire as sw
from stepwire._disk import _files
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._draft import Draft
from stepwire.checkpoint._part import Layout, Part
from stepwire.store._settings import TableSettings
from stepwire.testing._peers import RawPeer, directory
from stepwire.wire._codes import Code, Op
from tests.checkpoint.support import files, has_no_leftovers, items, manifest, state, train
from tests.support.sites import RankProcess, ServerProcess, fresh_url, raises, until


@pytest.fixture
def job(servers, tmp_path):
    """Two tables on two shards, saved both ways, and trained further."""
    client = servers.client(2)
    tables = [train(items(client, name=name), 20) for name in ("a", "b")]
    client.save(tmp_path / "saved")
    client.checkpoint("saved")
    return client, [train(table, 25) for table in tables]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize("kind", ["load", "restore"])
@pytest.mark.parametrize(
    ("harm", "cause"), [(flip, "checksum"), (cut, "bytes"), (lambda path: path.unlink(), "missing")]
)
def test_harm_to_the_last_part_changes_no_table(servers, tmp_path, job, kind, harm, cause):
    client, tables = job
    before = list(map(state, tables))
    directory = tmp_path / "saved" if kind == "load" else servers.shares(client, "saved")[1]
    name = manifest(directory)["tables"][-1]["parts"][-1]["file"]
    harm(directory / name)
    with raises("bad_checkpoint", f"{name}.*{cause}"):
        client.load(directory) if kind == "load" else client.restore("saved")
    assert list(map(state, tables)) == before
    train(tables[0], 26)


def test_a_newer_format(servers, tmp_path, job):
    for folder in (tmp_path / "saved", servers.shares(job[0], "saved")[1]):
        later = {"format": "stepwire-checkpoint", "version": 4, "anything": []}
        (folder / "manifest.json").write_text(json.dumps(later))
    with raises("newer_format", "version 4.*upgrade"):
        job[0].load(tmp_path / "saved")
    with raises("newer_format", "shard 1"):
        job[0].restore("saved")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda table: table.parts.append(_manifest.PartEntry("../x", 8, "", 0, 0, 0)), "regex"),
        (lambda table: setattr(table, "clock", 3), "touched"),
        (lambda table: setattr(table, "settings", TableSettings(5)), "tensors"),
        (lambda table: setattr(table, "delta", True), "base lacks"),
    ],
)
def test_a_manifest_with_a_good_checksum_and_bad_contents(servers, tmp_path, job, edit, cause):
    edited = _manifest.read(tmp_path / "saved")
    edit(edited.tables[1])
    (tmp_path / "saved" / "manifest.json").write_bytes(_manifest.encode(edited))
    client = servers.client()
    with raises("bad_checkpoint", cause):
        client.load(tmp_path / "saved")
    with raises("unknown_table"):
        client.table("a")


def test_a_part_with_a_count_that_no_table_could_have(servers, tmp_path):
    settings = TableSettings(1, admission=sw.MinCount(3))
    layout, table = Layout.of(settings), _manifest.TableEntry("items", settings, 1, 0)
    with Draft(tmp_path / "made", "0" * 16) as draft:
        draft.add(table, Part(layout, layout.header(0, 1, 0)[0] + bytes(12)))
        draft.seal(_manifest.Manifest("0" * 16, [table]))
        draft.publish()
    with raises("bad_checkpoint", "counts outside 1 to 2"):
        servers.client().load(tmp_path / "made")


def test_of_a_key_that_a_part_repeats_the_last_row_counts(servers, tmp_path):
    settings = TableSettings(1, evict_after=5)
    layout, table = Layout.of(settings), _manifest.TableEntry("items", settings, 9, 1)
    columns = np.array([7, 7, 8, 8, 9, 8, 9, 2]).tobytes() + np.float32([1, 2, 3, 4]).tobytes()
    with Draft(tmp_path / "made", "0" * 16) as draft:
        draft.add(table, Part(layout, layout.header(4, 0, 0)[0] + columns))
        draft.seal(_manifest.Manifest("0" * 16, [table]))
        draft.publish()
    client = servers.client()
    client.load(tmp_path / "made")
    loaded = client.table("items")
    rows = loaded.pull([7, 8], missing="zeros")
    assert (len(loaded), rows.tolist()) == (1, [[2], [0]])  # 8 has expired.


def test_what_is_not_a_checkpoint(tmp_path, job):
    client = job[0]
    for path in ("nothing", ".", "saved/manifest.json"):
        with raises("no_checkpoint"):
            client.load(tmp_path / path)
    with raises("no_checkpoint", "no checkpoint 'nothing'; give a name"):
        client.restore("nothing")
    for path in (None, 5, b"saved", [5]):
        with pytest.raises(TypeError, match="path"):
            client.load(path)
    for path in ("", []):
        with pytest.raises(ValueError, match="empty"):
            client.load(path)


def test_paths_as_people_type_them(tmp_path, job, monkeypatch):
    client, tables = job
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    client.save("runs/été 1 [a]*/")
    client.save("~/runs/../second", base="./runs/été 1 [a]*")
    train(tables[0], 30)
    client.load(tmp_path / "second")
    assert tables[0].step == 25


@pytest.mark.parametrize(
    "name", ["..", "../x", "a/../../x", "a..b", "/x", ".", "", "a\n", "é" * 101]
)
def test_a_name_is_never_a_path(servers, tmp_path, name):
    (url,) = servers.start()
    client = servers.connect(url)
    items(client)
    before = sorted(tmp_path.rglob("*"))
    for operation in (client.checkpoint, client.restore):
        with pytest.raises(ValueError, match="not a path"):
            operation(name)
    peer = RawPeer(url)
    servers.callback(peer.close)
    begin = {"shard": 0, "shards": 1, "group": client._cluster.group}
    assert peer.ask(Op.SAVE, begin, tag=1 << 16)[0] == 0
    for op in (Op.WRITE_SHARE, Op.FIND_SHARE):
        status, why = peer.ask(op, {"name": name, "id": "0" * 16, "clocks": [0]}, tag=1 << 16)
        assert (status, b"not a path" in why) == (Code.BAD_REQUEST, True)
    assert sorted(tmp_path.rglob("*")) == before


def test_shares_that_do_not_make_a_checkpoint(servers, job):
    client = job[0]
    client.checkpoint("2026-01-05 10:00")
    first, second = servers.shares(client, "saved"), servers.shares(client, "2026-01-05 10:00")
    for paths in (first[0], [first[1], first[1]]):
        with raises("bad_checkpoint", "one of 2 shares"):
            client.load(paths)
    with raises("bad_checkpoint", "not shares of one"):
        client.load([first[0], second[1]])
    alone = servers.client()
    shutil.copytree(first[0], servers.shares(alone, "saved")[0])
    with raises("shard_mismatch", r"client\.load"):
        alone.restore("saved")
    shutil.rmtree(first[1])
    shutil.copytree(second[1], first[1])
    with raises("bad_checkpoint", "different checkpoints"):
        client.restore("saved")


def test_a_delta_among_the_shares_is_not_restored_as_if_it_were_whole(servers, tmp_path):
    client = servers.client()
    table = train(items(client), 20)
    client.save(tmp_path / "base")
    before, (directory,) = state(train(table, 21)), servers.shares(client, "delta")
    client.save(directory, base=tmp_path / "base")
    with raises("bad_checkpoint", r"is a delta.*client\.load"):
        client.restore("delta")
    assert state(table) == before


def save_under_a_size_limit(client, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    client.save(path)


def test_a_full_disk_at_the_client(servers, tmp_path, job):
    client, tables = job
    before = files(tmp_path / "saved")
    rank = RankProcess(client._cluster.urls, save_under_a_size_limit, tmp_path / "saved")
    servers.callback(rank.close)
    with raises("file_error", "saved.*File too large.*unchanged"):
        rank.result()
    assert files(tmp_path / "saved") == before
    train(tables[0], 26)


def test_a_full_disk_at_one_server(servers, tmp_path):
    full = servers.enter_context(ServerProcess(fresh_url("shm"), "--data-dir", str(tmp_path / "f")))
    client = servers.connect([*servers.start(), full.url])
    table = train(items(client), 20)
    client.checkpoint("latest")
    saved = state(table)
    table.assign(np.arange(200_000), np.ones((200_000, 4)))
    client.save(tmp_path / "large")
    directories = [servers.data_dirs[client._cluster.urls[0]], tmp_path / "f"]
    before = [files(directory / "checkpoints") for directory in directories]
    # Above what the server has written to any one file so far, and below a part with its slots.
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
    with raises("file_error", "shard 1.*File too large"):
        client.checkpoint("latest")
    assert [files(directory / "checkpoints") for directory in directories] == before
    client.restore("latest")
    assert state(table) == saved


def test_a_share_that_one_server_fails_to_publish_is_still_found(servers, job, monkeypatch):
    (client, tables), rename = job, _files.rename
    shares, saved = servers.shares(client, "saved"), state(tables[0])

    def fail_on_shard_1(source, target):
        if target.parent == shares[1]:
            raise OSError("no rename today")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(_files, "rename", fail_on_shard_1)
        with raises("file_error", "no rename today"):
            client.checkpoint("saved")
    assert manifest(shares[0])["id"] != manifest(shares[1])["id"]
    for put_back in (lambda: client.restore("saved"), lambda: client.load(shares)):
        train(tables[0], 30)
        put_back()
        assert state(tables[0]) == saved
    client.checkpoint("saved")
    assert all(map(has_no_leftovers, shares))


def test_a_load_is_refused_while_a_rank_is_connected_and_ends_an_idle_session(
    servers, tmp_path, job
):
    client, tables = job
    rank = servers.connect(client._cluster.urls)
    rank.table("b").session(0, 2)
    for put_back in (lambda: client.load(tmp_path / "saved"), lambda: client.restore("saved")):
        with raises("table_in_use", "a rank has a session on table 'b'"):
            put_back()
    assert [table.step for table in tables] == [25, 25]
    rank.close()

    def loads():
        try:
            client.load(tmp_path / "saved")
        except sw.StepwireError as failure:
            return failure.code != "table_in_use"
        return True

    until(loads)
    assert [(each.clock, each.session) for each in tables[1]._remote.status()] == [(20, None)] * 2


def test_shards_at_different_steps(servers, tmp_path, job):
    client, tables = job
    before = [files(path) for path in (tmp_path / "saved", *servers.shares(client, "saved"))]
    ahead = RawPeer(client._cluster.urls[1])
    servers.callback(ahead.close)
    payload = sw.wire.pack(sw.wire.Header(session=9, dim=4), [], np.empty((0, 4)))
    assert ahead.ask(Op.EXCHANGE, payload, table=tables[1]._remote.ids[1])[0] == 0
    with raises("step_mismatch", r"'b' have committed \[25, 26\]"):
        client.save(tmp_path / "saved")
    with raises("step_mismatch"):
        client.checkpoint("saved")
    assert [
        files(path) for path in (tmp_path / "saved", *servers.shares(client, "saved"))
    ] == before
    train(tables[0], 26)


def test_the_shards_of_an_asynchronous_table_may_differ(servers, tmp_path):
    client = servers.client(2)
    table = items(client)
    with table.session(mode=sw.Async()) as session:
        session.commit([1], np.ones((1, 4)))
    ahead = RawPeer(client._cluster.urls[1])
    servers.callback(ahead.close)
    seat = {"table": table._remote.ids[1], "tag": 5}
    terms = {"terms": {"world": 1, "mode": "async"}, "rank": 0, "client": 5}
    header = sw.wire.Header(
        session=json.loads(ahead.ask(Op.OPEN, terms, **seat)[1])["session"], dim=4
    )
    assert ahead.ask(Op.STEP, sw.wire.pack(header) + directory(0, b""), **seat)[0] == 0
    client.save(tmp_path / "saved")
    client.checkpoint("saved")
    assert ahead.ask(Op.LEAVE, {"rank": 0}, **seat)[0] == 0
    assert [each.clock for each in table._remote.status()] == [1, 2]
    for put_back in (lambda: client.restore("saved"), lambda: client.load(tmp_path / "saved")):
        put_back()
        assert [each.clock for each in table._remote.status()] == [2, 2]


def test_other_settings_than_the_checkpoints(servers, tmp_path, job):
    client = servers.client()
    first, _ = items(client, sw.Adam(0.5), "a"), items(client, name="b", evict_after=3)
    with raises("config_mismatch", "'b' exists with evict_after=3, not 12"):
        client.load(tmp_path / "saved")
    assert first.step == 0


def test_a_load_that_does_not_fit_changes_nothing_and_keeps_no_memory(servers, tmp_path):
    roomy, tight = servers.client(), servers.client(max_memory=3 << 20)
    for client, rows in ((roomy, 20_000), (tight, 4000)):
        table = client.table("items", 64)
        table.assign(np.arange(rows), np.ones((rows, 64)))
        client.save(tmp_path / str(rows))
    before = state(table)
    with raises("out_of_memory", "max_memory"):
        tight.load(tmp_path / "20000")
    for _ in range(4):
        assert state(table) == before
        tight.load(tmp_path / "4000")


def test_servers_with_no_tables_do_not_replace_a_checkpoint(servers, tmp_path, job):
    before = files(tmp_path / "saved")
    with raises("unknown_table", "no tables"):
        servers.client().save(tmp_path / "saved")
    assert files(tmp_path / "saved") == before


def test_a_server_with_no_data_dir(client):
    items(client)
    for operation in (client.checkpoint, client.restore):
        with raises("unsupported", "--data-dir"):
            operation("latest")


def test_a_plug_in_store(servers, tmp_path, job):
    class Store:
        open = pull = apply = close = print

    with sw.Server(fresh_url("shm"), store=Store()) as server:
        client = servers.connect(server.urls)
        for operation in (client.save, client.load):
            with raises("unsupported", "plug-in store"):
                operation(tmp_path / "saved")
