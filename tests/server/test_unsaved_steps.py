"""A server with no data directory says, as it stops, which steps end with it."""

import logging

import pytest

import stepwire as sw
from tests.support.sites import PATIENCE, ServerProcess, fresh_url


def train(client, name, steps):
    with client.table(name, 1).session() as session:
        for _ in range(steps):
            session.commit([1], [[1.0]])


def test_the_command_counts_the_steps_since_the_last_save(tmp_path, capfd):
    with ServerProcess(fresh_url("shm")) as server:
        with sw.connect(server.url, PATIENCE) as client:
            train(client, "items", 4), train(client, "saved", 9)
            client.save(tmp_path / "saved")
            train(client, "items", 3), train(client, "users", 2)
        server.terminate()
        assert server.wait(PATIENCE) == 0
    said = "3 steps that no save has, in table 'items', and up to as many in 1 more"
    assert said in capfd.readouterr().err


@pytest.mark.parametrize("kept_by", ["save", "load", "data_dir", "checkpoint"])
def test_it_says_nothing_of_steps_that_are_kept(tmp_path, caplog, kept_by):
    with sw.connect("local://") as client:
        train(client, "items", 2)
        client.save(saved := tmp_path / "saved")
    options = {kept_by: saved} if kept_by in ("data_dir", "checkpoint") else {}
    with sw.Server(fresh_url("shm"), **options) as server, sw.connect(server.urls) as client:
        if kept_by != "checkpoint":
            train(client, "items", 5)
        if kept_by in ("save", "load"):
            getattr(client, kept_by)(saved)
    assert not caplog.text


def test_a_local_server_says_it_only_when_asked(caplog):
    caplog.set_level(logging.INFO, "stepwire")
    with sw.connect("local://") as client:
        train(client, "items", 1)
    [record] = [each for each in caplog.records if "1 step that no save has" in each.message]
    assert record.levelno == logging.INFO
