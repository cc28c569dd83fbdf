"""`stepwire export` and `import`, in every format."""

import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.cli import _moving
from stepwire.formats import _tensors
from stepwire.formats._registry import WRITERS
from stepwire.formats._repeats import find_repeat
from stepwire.formats._rows import Outgoing
from tests.support.exports import FORMATS, by_key, sample
from tests.support.sites import PATIENCE, ServerProcess, fresh_url, raises, until

COMMAND = [sys.executable, "-m", "stepwire"]
every_format = pytest.mark.parametrize("kind", FORMATS)


def write(kind, keys, values, path="file"):
    """Without the checks of `export`, as another program might."""
    keys, values = np.array(keys, np.uint64), np.array(values, np.float32)
    WRITERS[kind](Path(path), Outgoing("items", values.shape[1], len(keys), [(keys, values)]))


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@every_format
@pytest.mark.parametrize(("count", "dim"), [(1, 1), (301, 5), (3, 65_536)])
def test_a_table_comes_back_with_the_same_bits(stepwire, monkeypatch, kind, count, dim):
    monkeypatch.setattr(_tensors, "BATCH_BYTES", 7 * (16 + 4 * dim))
    table = stepwire.fill("ein Tisch/ü", *sample(count, dim))
    assert f"of dim {dim} to file" in stepwire("export", table.name, "file", "--format", kind)
    assert f"imported {count} row" in stepwire("import", "copy", "file")
    assert stepwire.rows("copy") == by_key(*sample(count, dim))
    assert stepwire("inspect", "file").startswith(f"file: {kind}, {count} row")


@every_format
def test_an_empty_table_is_exported_and_imported(stepwire, kind):
    stepwire.client.table("items", 4)
    stepwire("export", "items", "file", "--format", kind)
    assert "imported 0 rows of dim 4" in stepwire("import", "items", "file")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.safetensors", "safetensors"), ("a.TXT", "paddle-text"), ("a.ckpt", "tensorflow")],
)
def test_the_suffix_chooses_the_format(stepwire, name, kind):
    stepwire.fill("items", *sample(), initializer=sw.Zeros())
    stepwire("export", "items", name)
    for path in [name, *files()]:
        assert f": {kind}, 300 rows" in stepwire("inspect", path)


def test_the_bytes_are_those_of_the_manual(stepwire):
    stepwire.fill("t", [7], [[1.0, 0.1]], initializer=sw.Zeros())
    stepwire("export", "t", "text", "--format", "paddle-text")
    stepwire("export", "t", "rows", "--format", "selected-rows")
    assert files() == {
        "text": b"7\t2\t1 0.100000001\n",
        "rows": bytes.fromhex(
            "00000000 0100000000000000 0700000000000000 0800000000000000 00000000 06000000"
            "080510011002 0000803f cdcccc3d"
        ),
    }


def test_an_import_keeps_the_tables_settings_and_other_rows(stepwire):
    table = stepwire.fill("items", [1, 2], [[1.0], [2.0]], optimizer=sw.Adam())
    write("safetensors", [2, 3], [[20], [30]])
    stepwire("import", "items", "file")
    assert table.pull([1, 2, 3]).ravel().tolist() == [1, 20, 30]
    settings = '{"optimizer": {"type": "Adagrad", "lr": 0.05}, "evict_after": 9}'
    assert "config_mismatch" in stepwire.fails("import", "items", "file", "--settings", settings)
    assert "Adagrad(lr=0.05" in stepwire("import", "new", "file", "--settings", settings)
    wanted = {"optimizer": sw.Adagrad(0.05), "initializer": sw.Zeros(), "evict_after": 9}
    assert len(stepwire.client.table("new", 1, **wanted)) == 2


@every_format
@pytest.mark.parametrize(
    ("key", "value", "says"),
    [
        (2**64 - 1, 0, "{0}s {1} and {2} both have id 18446744073709551615 (or -1)"),
        (77, np.nan, "{0} {2}: value 2 of id 77 is NaN"),
        (77, -np.inf, "{0} {2}: value 2 of id 77 is infinite"),
    ],
)
def test_a_fault_in_the_last_row_changes_nothing(stepwire, monkeypatch, kind, key, value, says):
    monkeypatch.setattr(_tensors, "BATCH_BYTES", 1000)
    keys, values = sample()
    keys[-1], values[-1, 1] = key, value
    write(kind, keys, values)
    table = stepwire.fill("items", [0], np.ones((1, 5)))
    before, places = table.digest(), ("line", 5, 300) if kind == "paddle-text" else ("row", 4, 299)
    for command in (["import", "items"], ["import", "new"], ["inspect"]):
        assert f"file: {says.format(*places)}" in stepwire.fails(*command, "file")
    assert table.digest() == before
    with raises("unknown_table"):
        stepwire.client.table("new")


@every_format
def test_another_dim_is_named(stepwire, kind):
    write(kind, [1], [[1, 2, 3]])
    stepwire.client.table("items", 4)
    assert "dim 3, but table 'items' has 4" in stepwire.fails("import", "items", "file")


@pytest.mark.parametrize("kind", ["safetensors", "selected-rows", "tensorflow"])
def test_every_cut_is_refused_and_no_flipped_bit_crashes(stepwire, kind):
    write(kind, [1, 2], [[1, 2], [3, 4]])
    sound = stepwire("inspect", "file")
    for name, whole in files().items():
        for at in range(len(whole)):
            Path(name).write_bytes(whole[:at])
            stepwire.fails("inspect", "file", "--format", kind)
            flipped = bytearray(whole)
            flipped[at] ^= 1 << at % 8
            Path(name).write_bytes(flipped)
            status, out, err = stepwire.run(["inspect", "file", "--format", kind])
            assert err.count("\n") == status
            if kind == "tensorflow":  # The one format with checksums.
                assert status == 1 or out == sound
        Path(name).write_bytes(whole)


def test_a_repeat_is_found_across_runs_on_disk():
    batches = np.split(np.arange(10_000, dtype=np.uint64) << np.uint64(40), 20)
    assert find_repeat(batches, run_keys=1200) is None
    for earlier in (0, 7, 19):
        key = batches[earlier][3:4]
        assert find_repeat([*batches, key], run_keys=1200) == key[0]
        assert find_repeat([key, *batches], run_keys=1200) == key[0]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["export", "items", "a.bin"], "give --format"),
        (["export", "nothing", "a.txt"], "unknown_table"),
        (["export", "layer", "a.txt"], "dense parameter"),
        (["export", "items", "no/where.txt"], "there is no directory"),
        (["export", "items", ".", "--format", "safetensors"], "not a regular file"),
        (["export", "items", ".", "--format", "tensorflow"], "name a prefix"),
        (["export", "items", "pipe", "--format", "paddle-text"], "not a regular file"),
        (["export", "items", "a.txt", "--server", "local://"], "running server"),
        (["export", "items", "a.txt", "--checkpoint", "."], "no_checkpoint"),
        (["export", "items", "a.txt", "--checkpoint", ".", "--server", "shm://a"], "not both"),
        (["import", "items", "two\nlines"], "two\\nlines: No such file"),
        (["import", "items", "."], "it is a directory"),
        (["import", "items", "pipe"], "cannot be read twice"),
        (["import", "layer", "file"], "dense parameter"),
        (["import", "items", "file", "--values", "v"], "--values means nothing"),
        (["import", "items", "file", "--format", "safetensors"], "safetensors header"),
        (["import", "new", "file", "--settings", "{"], "--settings takes JSON"),
        (["import", "new", "file", "--settings", '{"dim": 3}'], "may have only"),
        (["import", "new", "file", "--settings", '{"optimizer": {"type": "Sgd"}}'], "'Sgd'"),
        (["inspect", "."], "no checkpoint in it"),
    ],
)
def test_a_mistake_is_one_line(stepwire, arguments, says):
    stepwire.fill("items", [1], [[1.0]])
    stepwire.client.dense("layer", np.ones(1))
    write("paddle-text", [1], [[2]])
    os.mkfifo("pipe")
    assert says in stepwire.fails(*arguments)
    assert sorted(os.listdir()) == ["file", "pipe"]


@pytest.mark.parametrize(("urls", "says"), [("", "give --server"), ("local://", "running server")])
def test_rows_are_never_imported_into_nowhere(stepwire, monkeypatch, urls, says):
    write("paddle-text", [1], [[2]])
    monkeypatch.setenv("STEPWIRE_SERVERS", urls)
    assert says in stepwire.fails("import", "items", "file")


def test_a_reader_that_has_left_is_no_error(stepwire):
    write("paddle-text", [1], [[2]])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = subprocess.run([*COMMAND, "inspect", "file"], stdout=pipe, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")


@every_format
def test_a_table_that_changes_is_exported_as_it_was_at_the_start(stepwire, monkeypatch, kind):
    table = stepwire.fill("items", *sample())

    @contextlib.contextmanager
    def meddling(*_):
        yield lambda _: table.delete(sample()[0])

    monkeypatch.setattr("stepwire.cli._export.progress", meddling)
    stepwire("export", "items", "file", "--format", kind)
    stepwire("import", "copy", "file")
    assert (len(table), stepwire.rows("copy")) == (0, by_key(*sample()))


def test_a_file_that_changes_during_the_check_is_not_imported(stepwire, monkeypatch):
    write("paddle-text", [1], [[2]])
    table, check = stepwire.client.table("items", 1), _moving.checked_count
    monkeypatch.setattr(
        _moving, "checked_count", lambda *its: (check(*its), write("paddle-text", [1], [[3]]))[0]
    )
    assert "changed while it was being checked" in stepwire.fails("import", "items", "file")
    assert len(table) == 0


@every_format
def test_a_failed_write_keeps_the_old_file(stepwire, kind):
    write(kind, [1], [[1]])
    before = files()
    stepwire.fill("items", *sample(5000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    result = subprocess.run(
        [*COMMAND, "export", "items", "file", "--format", kind],
        # Room for the rings, which are files too, would be room for the export.
        env={**os.environ, "STEPWIRE_SERVERS": stepwire.tcp_urls},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("stepwire: cannot write beside file")
    assert "File too large" in result.stderr
    assert files() == before


def test_sigterm_removes_the_unfinished_file(stepwire):
    stepwire.fill("items", np.arange(200_000), np.full((200_000, 64), 0.1, np.float32))
    command = [*COMMAND, "export", "items", "a.txt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:
        until(lambda: any(path.stat().st_size for path in Path().iterdir()))
        export.send_signal(signal.SIGTERM)
        assert export.communicate(timeout=PATIENCE)[1] == "stepwire: interrupted\n"
    assert os.listdir() == []


def test_a_server_that_fills_up_says_how_far_the_import_came(stepwire):
    write("safetensors", np.arange(20_000), np.ones((20_000, 256)))
    with sw.Server(fresh_url("shm"), max_memory=16 << 20) as small:
        said = stepwire.fails("import", "items", "file", "--server", small.urls[0])
    assert "out_of_memory" in said
    assert "of the file's 20,000 rows; importing it again is safe" in said


def test_ctrl_c_says_how_far_the_import_came(stepwire, monkeypatch):
    write("safetensors", np.arange(3), np.ones((3, 2)))
    monkeypatch.setattr(sw.Table, "assign", lambda *_: signal.raise_signal(signal.SIGINT))
    status, _, said = stepwire.run(["import", "items", "file"])
    assert status == 128 + signal.SIGINT
    assert "interrupted. Table 'items' has at least 0 of the file's 3 rows" in said


def test_a_terminal_shows_progress(stepwire, monkeypatch):
    monkeypatch.setattr("stepwire._disk._progress._QUIET_SECONDS", 0)
    stepwire.fill("items", *sample())
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal:
        for command in ("export", "import"):
            with contextlib.redirect_stderr(terminal):
                stepwire(command, "items", "a.safetensors")
        terminal.flush()
        shown = screen.read(4096).decode()
    assert all(f"{doing}: " in shown for doing in ("exporting", "checking", "importing"))


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[] if k == "safetensors" else [pytest.mark.heavy]) for k in FORMATS],
)
@pytest.mark.timeout(600)
def test_memory_stays_far_below_the_tables_size(stepwire, kind):
    count, dim = (30_000 if kind == "paddle-text" else 250_000), 256
    with ServerProcess(fresh_url("shm")) as server, sw.connect(server.url) as client:
        table = client.table("items", dim)
        table.assign(np.arange(count), np.full((count, dim), 0.1, np.float32))
        tracemalloc.start()
        try:
            stepwire("export", "items", "file", "--format", kind, "--server", server.url)
            stepwire("import", "items", "file", "--server", server.url)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    size = sum(path.stat().st_size for path in Path().iterdir())
    for path in Path().iterdir():
        path.unlink()
    # A few batches of 8 MiB are alive at once, and the format's library may be imported meanwhile.
    assert peak < max(size, 4 * count * dim) / (3 if kind == "paddle-text" else 4)


@pytest.mark.parametrize("source", ["servers", "checkpoint"])
def test_a_whole_model_is_exported_in_one_command(stepwire, source):
    names = ["../a b", "é" * 100]
    for dim, name in enumerate(names, 1):
        stepwire.fill(name, *sample(9, dim))
    stepwire.client.dense("bias", bias := np.arange(6, dtype=np.float32).reshape(2, 3))
    stepwire.client.save("saved")
    flags = ["--checkpoint", "saved"] * (source == "checkpoint")
    assert "exported 3 tables" in stepwire("export", "--all", "model", *flags)
    index = json.loads(Path("model/tables.json").read_text())
    np.testing.assert_array_equal(np.load(Path("model", index["bias"]["file"])), bias)
    for dim, name in enumerate(names, 1):
        stepwire("import", f"copy{dim}", f"model/{index[name]['file']}")
        assert stepwire.rows(f"copy{dim}") == by_key(*sample(9, dim))
    assert "is there already" in stepwire.fails("export", "--all", "model", *flags)
    assert sorted(os.listdir()) == ["model", "saved"]
