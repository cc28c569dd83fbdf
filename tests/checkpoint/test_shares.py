"""One server's tables to files and back, with no server running."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import stepwire as sw
from stepwire._disk import _files
from stepwire.checkpoint import _part
from stepwire.checkpoint._draft import Draft
from stepwire.store._native import NativeStorage
from stepwire.store._settings import TableSettings
from tests.support.shares import StoredTable, read_share, write_share
from tests.support.sites import raises


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(_part, "PART_BYTES", 4096)


def stored(rows, name="items"):
    settings = TableSettings(3, sw.Adagrad(0.1, initial_accumulator=0.5), evict_after=9)
    store = NativeStorage(None).open(name, settings, 7)
    keys = np.arange(rows, dtype=np.uint64) * np.uint64(2**63 + 1)
    store.assign(keys, np.arange(3 * rows, dtype=np.float32).reshape(-1, 3), True)
    return StoredTable(name, settings, 7, store)


def summary(tables):
    return [(t.name, t.settings, t.clock, t.store.rows, t.store.digest()) for t in tables]


def read(directory):
    return summary(read_share(directory)[1])


def listing(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_tables_come_back_as_they_were(tmp_path):
    tables = [stored(10_000), stored(0, "../empty\n")]
    write_share(tmp_path / "a" / "b", tables, 2, 5)
    manifest, back = read_share(tmp_path / "a" / "b")
    assert summary(back) == summary(tables)
    assert (manifest.shard, manifest.shards) == (2, 5)


def test_the_safetensors_library_reads_the_parts(tmp_path):
    write_share(tmp_path, [stored(300)])
    (table,) = json.loads((tmp_path / "manifest.json").read_text())["checkpoint"]["tables"]
    parts = [load_file(tmp_path / part["file"]) for part in table["parts"]]
    assert len(parts) == 3
    keys, values, slots, touched = (
        np.concatenate([part[name] for part in parts])
        for name in ("keys", "values", "slots", "touched")
    )
    assert values[np.argsort(keys % 2**63)].ravel().tolist() == list(range(900))
    assert (set(slots.ravel()), set(touched)) == ({0.5}, {7})


@pytest.mark.parametrize("operation", ["write", "sync", "rename"])
@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replacing"])
def test_a_failure_at_each_write_sync_and_rename(tmp_path, monkeypatch, operation, replaces):
    old, new, real = [stored(150)], [stored(300)], getattr(_files, operation)
    for failing in itertools.count():
        home, calls = tmp_path / str(failing), itertools.count()
        home.mkdir()
        if replaces:
            write_share(home / "share", old)
        before = listing(home)

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(_files, operation, fail_once)
            try:
                write_share(home / "share", new)
                break
            except sw.StepwireError as caught:
                failure = caught
        assert (failure.code, "Input/output error" in failure.message) == ("file_error", True)
        if "it is in place" in failure.message:
            assert read(home / "share") == summary(new)
        elif replaces:
            assert (read(home / "share"), listing(home)) == (summary(old), before)
        else:
            assert set(listing(home)) <= {".share.partial"}
        write_share(home / "share", new)
        assert (read(home / "share"), len(listing(home))) == (summary(new), 7)
    assert failing >= {"write": 4, "sync": 7, "rename": 1}[operation]


def test_everything_is_synced_before_the_rename_that_publishes_it(tmp_path, monkeypatch):
    events, rename = [], _files.rename
    monkeypatch.setattr(_files, "sync", lambda fd: events.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(_files, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    for holder in (tmp_path, tmp_path / "share"):
        events.clear()
        write_share(tmp_path / "share", [stored(300)])
        inside = [tmp_path / "share", *(tmp_path / "share").rglob("[!.]*")]
        assert {path.stat().st_ino for path in inside} <= set(events[: events.index("rename")])
        assert events[-2:] == ["rename", holder.stat().st_ino]


def test_no_flipped_bit_or_cut_in_the_manifest_goes_unnoticed(tmp_path):
    write_share(tmp_path, [stored(5)])
    path, good = tmp_path / "manifest.json", read(tmp_path)
    whole = path.read_bytes()
    flipped = [
        whole[:at] + bytes([b ^ 1 << at % 8]) + whole[at + 1 :] for at, b in enumerate(whole)
    ]
    for data in flipped + [whole[:size] for size in range(0, len(whole) - 1, 7)]:
        path.write_bytes(data)
        with pytest.raises(sw.StepwireError, match=r"manifest\.json") as caught:
            read(tmp_path)
        assert caught.value.code in ("bad_checkpoint", "newer_format")
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"  \r\n"))
    assert read(tmp_path) == good


def test_other_files_in_the_directory_are_left_alone(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    for rows in (5, 6):
        write_share(tmp_path, [stored(rows)])
    assert (tmp_path / "model.pt").read_text() == "mine"
    (tmp_path / "manifest.json").write_text("{}")
    with raises("file_error", "is not a checkpoint's"):
        write_share(tmp_path, [stored(5)])
    with raises("file_error", "model.pt"):
        write_share(tmp_path / "model.pt", [stored(5)])
    assert [(tmp_path / name).read_text() for name in ("manifest.json", "model.pt")] == [
        "{}",
        "mine",
    ]


@pytest.mark.parametrize("name", [".", "new"])
def test_two_saves_cannot_write_one_path_at_once(tmp_path, name):
    with Draft(tmp_path / name, "0" * 16), raises("file_error", "another save"):
        write_share(tmp_path / name, [stored(5)])
    assert listing(tmp_path) == [".lock"] * (name == ".")


@pytest.fixture
def nfs_locks(monkeypatch):
    """As flock(2) says of NFS, where each descriptor here stands for a host of its own."""
    real = fcntl.flock

    def flock(file, how):
        descriptor = file if isinstance(file, int) else file.fileno()
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return  # Only that host sees it.
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replacing"])
def test_savers_on_several_hosts_leave_a_whole_checkpoint(tmp_path, nfs_locks, replaces):
    tables, together = [[stored(rows)] for rows in (5, 6, 7)], threading.Barrier(3)

    def save(path, mine):
        together.wait()
        with contextlib.suppress(sw.StepwireError):
            write_share(path, mine)
            return summary(mine)

    with ThreadPoolExecutor(3) as hosts:
        for path in (tmp_path / str(number) for number in range(40)):
            if replaces:
                write_share(path, [stored(4)])
            saved = list(filter(None, hosts.map(save, [path] * 3, tables)))
            assert read(path) in saved


def test_a_saver_that_finds_the_target_made_meanwhile_replaces_it(tmp_path, monkeypatch):
    make = _files.make_directory

    def another_saver_first(path, is_private):
        monkeypatch.setattr(_files, "make_directory", make)
        write_share(tmp_path / "share", [stored(5)])
        make(path, is_private)

    monkeypatch.setattr(_files, "make_directory", another_saver_first)
    write_share(tmp_path / "share", [stored(6)])
    assert read(tmp_path / "share") == summary([stored(6)])
    assert [path.name for path in tmp_path.iterdir()] == ["share"]


@pytest.mark.parametrize("cause", [errno.ENOLCK, errno.ENOSYS], ids=["NFS", "Lustre"])
def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch, cause):
    def flock(*_):
        raise OSError(cause, os.strerror(cause))

    write_share(tmp_path, [stored(5)])
    monkeypatch.setattr(fcntl, "flock", flock)
    with raises("file_error", "cannot lock files.*lock daemon"):
        write_share(tmp_path, [stored(6)])
    assert read(tmp_path) == summary([stored(5)])


def test_a_rename_that_fails_after_it_took_effect_counts_as_done(tmp_path, monkeypatch):
    def replace_twice(source, target, real=os.replace):
        real(source, target)
        real(source, target)

    monkeypatch.setattr(os, "replace", replace_twice)
    for rows in (5, 6):
        write_share(tmp_path / "share", [stored(rows)])
        assert read(tmp_path / "share") == summary([stored(rows)])


def test_old_parts_stay_until_the_manifest_that_drops_them_has_been_synced(tmp_path, monkeypatch):
    write_share(tmp_path, [stored(5)])
    (old,), manifest = tmp_path.glob("parts-*"), (tmp_path / "manifest.json").read_bytes()

    def fail_once_published(path, real=_files.sync_directory):
        if (tmp_path / "manifest.json").read_bytes() != manifest:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(path)

    monkeypatch.setattr(_files, "sync_directory", fail_once_published)
    for says in ("it is in place", "unchanged"):
        with raises("file_error", says):
            write_share(tmp_path, [stored(6)])
        assert old.is_dir()


def test_a_directory_whose_sync_failed_is_made_again(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(_files, "sync", fail)
    for _ in range(2):
        with pytest.raises(OSError, match="Input/output"):
            _files.make_directory(tmp_path / "new")
