"""A torn last record is dropped. Anything else wrong with the directory stops the start."""

import json
import shutil
import struct
from functools import partial

import numpy as np
import pytest

import stepwire as sw
from stepwire._disk._crc32c import crc32c
from stepwire.log._changes import FORMAT
from stepwire.log._records import records
from stepwire.testing._waits import until
from tests.server.journal import jobs
from tests.support.sites import raises


def contents(data):
    return {path: path.read_bytes() for path in data.rglob("*") if path.is_file()}


def refused(running, data, code, *words):
    before = contents(data)
    with raises(code, *words), running():
        pass
    assert contents(data) == before


def framed(kind, body):
    """From docs/internals/formats.md."""
    header = struct.pack("<4sIQI", b"swlg", kind, len(body), 0)
    return header + struct.pack("<I", crc32c(0, header)) + body + struct.pack("<I", crc32c(0, body))


@pytest.fixture
def three_steps(running, data):
    """The log as a kill after its third step leaves it, and where that step's record starts."""
    with running() as client:
        table = client.table("items", 1, optimizer=sw.SGD(1), initializer=sw.Zeros())
        session = table.session()
        for _ in range(3):
            session.commit([1], [[-1.0]])
        (log,) = data.glob("log-*")
        whole = log.read_bytes()
    log.write_bytes(whole)
    return log, whole, [*records(log)][-1].start


def steps_and_row(running):
    with running() as client:
        return client.table("items").step, client.table("items").pull(1)[0]


def test_the_last_record_may_be_cut_anywhere(running, three_steps):
    log, whole, last = three_steps
    for size in range(last, len(whole), 3):
        log.write_bytes(whole[:size])
        assert steps_and_row(running) == (2, 2)
        assert steps_and_row(running) == (2, 2)


@pytest.mark.parametrize("zeroed_from", [0, 10, 40])
def test_a_power_cut_may_leave_zeros_in_it(running, three_steps, zeroed_from, caplog):
    log, whole, last = three_steps
    log.write_bytes(whole[: last + zeroed_from].ljust(len(whole) + 4096, b"\0"))
    assert steps_and_row(running) == (2, 2)
    assert "torn" in caplog.text


def test_a_flipped_bit_anywhere_before_it_is_noticed(running, data, three_steps):
    log, whole, last = three_steps
    for at in range(0, last, 5):
        log.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        refused(running, data, "data_damaged", log.name)


def test_after_a_clean_stop_the_last_step_is_guarded_too(running, data, three_steps):
    log, whole, _ = three_steps
    assert steps_and_row(running) == (3, 3)
    stopped = bytearray(log.read_bytes())
    stopped[len(whole) - 6] ^= 1
    log.write_bytes(stopped)
    refused(running, data, "data_damaged", "others follow")


def test_records_that_are_whole_but_wrong_are_refused(running, data, three_steps):
    log, whole, last = three_steps
    step = whole[last:]
    for tail in (step, framed(9, b""), framed(1, b"{}\n"), framed(2, b"x"), framed(2, bytes(48))):
        log.write_bytes(whole + tail)
        refused(running, data, "data_damaged", f"byte {len(whole):,}")


def test_a_newer_format_says_to_upgrade(running, data, three_steps):
    three_steps[0].write_bytes(
        framed(1, json.dumps({"format": FORMAT + 1, "new": 1}).encode() + b"\n")
    )
    refused(running, data, "newer_format", "upgrade")


def test_missing_and_damaged_files_are_named(running, data, tmp_path):
    with running(log_bytes=1) as client:
        jobs.train(client, 100)
        until(lambda: len(list(data.iterdir())) == 3)
    (log,), (state,) = data.glob("log-*"), data.glob("state-*")
    part = max(state.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    good = shutil.copytree(data, tmp_path / "good")
    harms = [
        (log.unlink, "data_damaged", log.name),
        (partial(log.write_bytes, b""), "data_damaged", log.name),
        (partial(shutil.rmtree, state), "data_damaged", state.name),
        (part.unlink, "bad_checkpoint", part.name),
        (lambda: part.write_bytes(part.read_bytes()[:-1]), "bad_checkpoint", part.name),
        (lambda: part.write_bytes(part.read_bytes()[:-4] + b"abcd"), "bad_checkpoint", part.name),
    ]
    for harm, code, named in harms:
        harm()
        refused(running, data, code, named)
        shutil.rmtree(data), shutil.copytree(good, data)
    with running() as client:
        assert jobs.state(client) == jobs.undisturbed(partial(jobs.train, steps=100))


def test_a_step_far_larger_than_the_writers_buffer_comes_back(running):
    rng = np.random.default_rng(0)
    for dim, rows in ((65_536, 5), (77, 9_000)):
        with running() as client:
            table = client.table(f"{dim}", dim)
            table.session().commit(np.arange(rows), rng.standard_normal((rows, dim), np.float32))
            digest = table.digest()
        with running() as client:
            assert client.table(f"{dim}").digest() == digest
