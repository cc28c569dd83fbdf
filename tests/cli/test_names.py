"""A table's name stays plain text wherever it is shown."""

import contextlib
import json
import logging
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from stepwire.cli._serve import _PlainFormatter
from tests.support.commands import COMMAND, PIPES, run, scrape
from tests.support.exports import FORMATS
from tests.support.sites import PATIENCE, fresh_url

NAMES = [
    'a"} 1\nforged{table="b\\n\' \\',
    "\x1b[2J\x1b]0;title\x07\r\x9b31m\x7f\u202e\u2028",
    "../../up/%s %(name)s {0} $HOME *",
    "商品 स्तर سلع",
    "--json",
]


def is_plain(text):
    lines = text.split("\n")
    return all(line.isprintable() and not line.startswith("forged") for line in lines)


@pytest.mark.parametrize("name", NAMES, ids=["quotes", "escapes", "path", "scripts", "flag"])
def test_in_every_command(stepwire, tmp_path, name):
    def shows(*arguments):
        status, out, err = stepwire.run(arguments)
        assert is_plain(out + err)
        assert repr(name) in out + err, out + err
        return status

    for command in ("abort", "drop"):
        assert shows(command, "--", name) == 1
    assert shows("export", "--", name, "none.safetensors") == 1
    table = stepwire.fill(name, [1, 2], np.ones((2, 2)))
    table.session(job=name)
    assert shows("drop", *stepwire.tcp_urls.split(","), "--", name) == 1
    assert (shows("stats"), shows("drop", "--", name), shows("abort", "--", name)) == (0, 1, 0)
    as_json = stepwire("stats", "--json")
    assert is_plain(as_json)
    assert json.loads(as_json)[0]["tables"][0]["name"] == name

    stepwire.client.save("saved")
    assert shows("inspect", "saved") == 0
    assert shows("export", "--checkpoint=saved", "other", "none.safetensors") == 1
    for kind in FORMATS:
        file = f"{kind} {name.replace('/', '_')}"  # As a script that exports each table would.
        assert is_plain(stepwire("export", f"--format={kind}", "--", name, file))
        assert is_plain(stepwire("inspect", file))
        assert shows("drop", "--", name) == shows("import", "--", name, file) == 0
    assert len(stepwire.client.table(name)) == 2
    assert {path.name.split()[0] for path in tmp_path.iterdir()} == {"saved", *FORMATS}


def test_in_labels_logs_and_file_names(stepwire, tmp_path):
    url, data, names = fresh_url("shm"), tmp_path / "a" / "b" / "data", [*NAMES, "nul\0"]
    flags = [f"--data-dir={data}", "--metrics=127.0.0.1:0", "--log-level=DEBUG"]
    command = [COMMAND, "serve", "--listen", url, *flags]
    with subprocess.Popen(command, **PIPES) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        metrics = [server.stdout.readline() for _ in range(2)][1].split()[-1]
        with sw.connect(url, PATIENCE) as client:
            for name in names:
                with contextlib.suppress(KeyError), client.table(name, 1).session(job=name) as each:
                    each.commit([1], [[1.0]])
                    raise KeyError(name)
            client.checkpoint("all")
            rows = {key[1] for key in scrape(metrics) if key[0] == "stepwire_table_rows"}
            assert rows == set(names)
            narrow = run("stats", url, env=os.environ | {"PYTHONIOENCODING": "ascii"})
            assert (narrow.returncode, "\\u5546" in narrow.stdout) == (0, True)
            for name in names:
                client.drop(name)
        server.terminate()
        log = server.communicate(timeout=PATIENCE)[1]
    inspected = stepwire("inspect", data)
    assert is_plain(log + inspected)
    for name in names:
        # Created, opened with its job, aborted and dropped.
        assert sum(f"table {name!r}" in line for line in log.splitlines()) == 4
        assert inspected.count(f"table {name!r}") == 2
    made = {str(Path(path).relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert all(path.startswith("a/b/data") for path in made - {"a", "a/b"})
    assert set("".join(made)) <= set("abcdefghijklmnopqrstuvwxyz0123456789-./")


def test_in_a_logged_traceback():
    fault = RuntimeError(NAMES[0] + NAMES[1])
    record = logging.makeLogRecord({"msg": NAMES[0], "exc_info": (RuntimeError, fault, None)})
    text = _PlainFormatter().format(record)
    assert is_plain(text)
    assert [line.startswith("  ") for line in text.split("\n")] == [False, True, True]


def test_wide_letters_keep_the_columns_straight(stepwire):
    for name in ("商品", "abcd", "e\u0301bcd"):
        stepwire.client.table(name, 1)
    rows = stepwire("stats").splitlines()[2:5]
    assert len({row.rpartition("'")[2] for row in rows}) == 1
