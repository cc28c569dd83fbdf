"""A full save, a delta and two servers' shares, in each version of the manifest."""

import json
import re
import shutil

import pytest

import stepwire as sw
from tests.stored import jobs

pytestmark = pytest.mark.parametrize("fixture", ["checkpoint_1_d0a27aa", "checkpoint_2_d0a27aa"])


@pytest.fixture
def copy(fixture, tmp_path):
    return shutil.copytree(jobs.HERE / fixture, tmp_path / "copy")


def train_on(client):
    jobs.train(client, jobs.find(client, *jobs.names(client)), 6)
    return jobs.contents(client)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("paths", [["delta"], ["full", "delta"], ["share1", "share0"]], ids=str)
def test_it_loads_and_trains_on(fixture, copy, paths, shards):
    wanted = jobs.recorded(fixture)
    with sw.connect(["local://"] * shards) as client:
        client.load(copy / "full")
        assert jobs.contents(client) == wanted["full"]
        client.load([copy / path for path in paths])
        assert jobs.contents(client) == wanted["delta"]
        assert train_on(client) == wanted["trained"]


def test_servers_restore_their_shares(fixture, copy, data):
    for shard in "01":
        shutil.copytree(copy / f"share{shard}", data / shard / "checkpoints/shares")
    with jobs.serving(data) as client:
        client.restore("shares")
        assert jobs.contents(client) == jobs.recorded(fixture)["delta"]
        assert train_on(client) == jobs.recorded(fixture)["trained"]


def test_it_is_the_base_of_a_new_delta(fixture, copy, client):
    client.load(copy / "delta")
    train_on(client)
    client.save(copy / "next", base=copy / "delta")
    tables = json.loads((copy / "next/manifest.json").read_text())["checkpoint"]["tables"]
    assert all(table["delta"] for table in tables)
    with sw.connect("local://") as other:
        other.load(copy / "next")
        assert jobs.contents(other) == jobs.recorded(fixture)["trained"]


def test_a_server_serves_its_weights(fixture, copy):
    def without_digests(tables):  # A digest covers the slots, which such a server leaves out.
        return {name: re.sub(r"digest \w+", "", each) for name, each in tables.items()}

    with (
        sw.Server("tcp://127.0.0.1:0", checkpoint=copy / "delta") as server,
        sw.connect(server.urls) as client,
    ):
        served = jobs.contents(client)
    assert without_digests(served) == without_digests(jobs.recorded(fixture)["delta"])


def test_inspect_finds_no_damage(copy, stepwire):
    assert stepwire("inspect", copy).count("every checksum matches") == 4
