"""`stepwire inspect` and `stepwire export`, on checkpoints."""

from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from tests.support.exports import FORMATS, by_key, sample
from tests.support.shares import StoredTable, write_share
from tests.support.sites import until


def save(directory, keys, values, shard=0, shards=1):
    settings = TableSettings(values.shape[1], sw.GroupAdam(l21=0.5), evict_after=9)
    store = NativeStorage(None).open("items", settings, 7)
    store.assign(keys, values, True)
    write_share(Path(directory), [StoredTable("items", settings, 7, store)], shard, shards)


def damage(directory):
    (part,) = Path(directory).rglob("*.safetensors")
    data = bytearray(part.read_bytes())
    data[-1] ^= 1
    part.write_bytes(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_checkpoint_is_exported_with_no_server(stepwire, monkeypatch, kind):
    keys, values = sample()
    values[-1] = 0
    save("saved", keys, values)
    with monkeypatch.context() as patch:
        patch.delenv("STEPWIRE_SERVERS")
        said = stepwire("export", "items", "file", "--format", kind, "--checkpoint", "saved")
    assert said == "exported 300 rows of dim 5 to file\n"
    stepwire("import", "copy", "file")
    assert stepwire.rows("copy") == by_key(keys, values)


def test_a_checkpoint_is_described(stepwire):
    save("saved", *sample(), shard=1, shards=3)
    said = stepwire("inspect", "saved")
    for fact in (
        "the share of shard 1 of 3\n",
        "table 'items': 300 rows of dim 5, step 7\n",
        "l21=0.5",
        "evict_after=9\n",
        "every checksum matches\n",
    ):
        assert fact in said
    assert stepwire("inspect", "saved/manifest.json") == said
    assert "one of 3 shares" in stepwire.fails("export", "items", "a.txt", "--checkpoint", "saved")


def test_damage_is_found(stepwire):
    save("saved", np.arange(3, dtype=np.uint64), np.ones((3, 2), np.float32))
    assert "it has ['items']" in stepwire.fails("export", "x", "a.txt", "--checkpoint", "saved")
    damage("saved")
    assert "not checked" in stepwire("inspect", "saved", "--quick")
    for command in (["inspect"], ["export", "items", "a.txt", "--checkpoint"]):
        assert "does not match its checksum" in stepwire.fails(*command, "saved")
    assert list(Path().iterdir()) == [Path("saved")]


def test_a_delta_is_described_and_exported_with_its_base(stepwire):
    keys, values = sample()
    table = stepwire.fill("items", keys, values)
    stepwire.client.dense("layer", np.ones((3, 4)))
    stepwire.client.save("base")
    table.delete(keys[:2])
    table.assign([keys[2], 99, 98], np.ones((3, 5)))
    stepwire.client.save("delta", base="base")
    said = stepwire("inspect", "delta")
    for fact in (
        "delta: delta ",
        ", at '../base'\n",
        "table 'items': 300 rows",
        "since the base: 3 rows changed, 2 keys deleted\n",
        "dense 'layer': shape (3, 4), step 0\n",
    ):
        assert fact in said
    stepwire("export", "items", "a.safetensors", "--checkpoint", "delta")
    stepwire("import", "copy", "a.safetensors")
    assert stepwire.rows("copy") == stepwire.rows("items")


def test_the_servers_shares_are_described_and_exported_together(stepwire):
    first, second = (sw.Server("tcp://127.0.0.1:0", data_dir=name) for name in "ab")
    with first, second, sw.connect(first.urls + second.urls) as client:
        client.table("items", 5).assign(*sample())
        client.checkpoint("night")
    said = stepwire("inspect", "b")
    assert "b/checkpoints/night: checkpoint " in said
    assert "the share of shard 1 of 2\n" in said
    shares = ["--checkpoint", "b/checkpoints/night", "--checkpoint", "a/checkpoints/night"]
    stepwire("export", "items", "a.txt", *shares)
    stepwire("import", "copy", "a.txt")
    assert stepwire.rows("copy") == by_key(*sample())


def test_a_data_directorys_log_is_described_and_checked(stepwire):
    with (
        sw.Server("tcp://127.0.0.1:0", data_dir="data") as server,
        sw.connect(server.urls) as client,
    ):
        table = client.table("items", 5)
        table.assign(*sample())
        table.delete([0])
        with table.session() as session:
            for _ in range(3):
                session.commit([1], np.ones((1, 5)))
        assert "table 'items': 1 assign, 1 delete, 3 steps\n" in stepwire("inspect", "data")
    (log,) = Path("data").glob("log-*")
    said, whole = stepwire("inspect", "data"), log.read_bytes()
    assert said == stepwire("inspect", log)
    assert said.endswith(" bytes: every checksum matches\n  the server stopped cleanly\n")
    log.write_bytes(whole[:-3])
    assert "of an unfinished record" in stepwire("inspect", "data")
    assert log.read_bytes() == whole[:-3]
    log.write_bytes(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
    assert "data_damaged" in stepwire.fails("inspect", "data")
    assert "not checked" in stepwire("inspect", "data", "--quick")
    log.rename("data/log-0000000002")
    assert "it is missing" in stepwire.fails("inspect", "data")


@pytest.mark.parametrize("data", [Path("data")])
def test_a_folded_log_is_described_with_its_state(stepwire, running):
    # The log grows before it has a limit, so that no write races with a compaction.
    with running() as client:
        for _ in range(40):
            client.table("items", 5).assign(*sample(3000))
    with running(log_bytes=1 << 20) as client:
        client.table("items").assign(*sample(3000))
        until(lambda: not Path("data/log-0000000001").exists())
        client.save("saved")
        client.load("saved")
    said = stepwire("inspect", "data")
    assert "data/state-0000000002: checkpoint " in said
    assert "table 'items': 3,000 rows of dim 5" in said
    assert "data/log-0000000002: log 2 " in said
    assert "1 load\n" in said
    Path("data/state-0000000002/manifest.json").unlink()
    assert "no_checkpoint" in stepwire.fails("inspect", "data")
