"""A data directory is its owner's alone."""

import os
import stat

import pytest

from tests.server.journal import jobs
from tests.support.sites import unavailable, until


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(root):
    return {(path.is_dir(), mode(path)) for path in [root, *root.rglob("*")]}


PRIVATE = {(True, 0o700), (False, 0o600)}


def fill(client, data):
    jobs.train(client, 70)
    client.checkpoint("first")
    until(lambda: not (data / "log-0000000001").exists())


def test_all_that_a_server_writes_is_private_and_a_save_elsewhere_is_not(running, data, tmp_path):
    with running(log_bytes=1, fsync=False) as client:
        fill(client, data)
        client.checkpoint("first")
        client.save(tmp_path / "models" / "saved")
    assert modes(data) == PRIVATE
    assert modes(tmp_path / "models") == {(True, 0o777), (False, 0o666)}


def test_a_directory_that_is_open_to_others_is_closed(running, data, tmp_path):
    with running(log_bytes=1, fsync=False) as client:
        fill(client, data)
    for path in [data, *data.rglob("*")]:
        path.chmod(0o777)
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    (link := data / "checkpoints" / "link").symlink_to(outside)
    (data / "lost+found").mkdir(0o700)
    with running():
        link.unlink()
    assert modes(data) == PRIVATE
    assert modes(outside) == {(True, 0o777), (False, 0o666)}


def test_another_programs_checkpoints_keep_their_modes(running, data):
    (theirs := data / "checkpoints" / "theirs").mkdir(parents=True)
    (theirs / "manifest.json").write_text("{}")
    for _ in range(2):
        with running() as client:
            jobs.train(client, 1)
            client.checkpoint("ours")
        assert modes(theirs) == {(True, 0o777), (False, 0o666)}
        assert mode(data) == mode(theirs.parent) == 0o777
        assert modes(theirs.parent / "ours") == PRIVATE


@pytest.mark.parametrize("kind", ["sticky", "has other folders", "another user's"])
def test_a_shared_directory_stays_open_and_the_files_in_it_do_not(running, data, kind, caplog):
    data.mkdir()
    if kind == "sticky":
        data.chmod(0o1777)
    elif kind == "has other folders":
        (data / "theirs").mkdir()
    elif os.geteuid():
        unavailable("only root can give a directory away")
    else:
        os.chown(data, 12345, -1)
    with running() as client:
        jobs.train(client, 1)
    assert mode(data) & 0o777 == 0o777
    assert mode(data / "lock") == mode(data / "log-0000000001") == 0o600
    assert "other users may write" in caplog.text
