import csv
import gzip
import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import fresh_url
from tests.support.torchrun import TORCHRUN, environment

EXAMPLES = Path(__file__).parents[2] / "examples"
MODES = ["plain", "sync", "async", "half-async", "geo"]
TOPICS = [["tiger", "cat", "jaguar"], ["money", "bank", "cash"], ["book", "paper", "library"]]


def criteo():
    """The first ten categories give the label away."""
    random, lines = np.random.default_rng(0), []
    for label in random.integers(2, size=2000):
        counts = random.choice(["", "-1", "0", "7", "90210"], 13)
        categories = random.choice(["", "68fd1e64", "05e91200"], 16)
        lines.append(
            "\t".join([str(label), *counts, *[f"0000000{label}"] * 10, *categories]) + "\n"
        )
    return "".join(lines)


def noisy_criteo():
    """One category hints at the label, and the others can only be learnt by heart."""
    random, lines = np.random.default_rng(0), []
    for label in random.integers(2, size=2000):
        hint, rare = label ^ (random.random() < 0.25), random.integers(1500, size=25)
        lines.append("\t".join(map(str, [label, *[""] * 13, hint, *rare])) + "\n")
    return "".join(lines)


def prose():
    """Topics take turns."""
    random = np.random.default_rng(0)
    return "".join(
        " ".join(random.choice(TOPICS[line // 20 % 3], 10)).title() + ".\n"
        for line in range(60_000)
    )


def queries():
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(TOPICS[row % 3], 3)) for row in range(600)]
    return "text,category\n" + "".join(f'"é, {t}?",c{i % 3}\n' for i, t in enumerate(texts))


def qualities(program, *arguments):
    command = [sys.executable, EXAMPLES / f"{program}.py", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "epoch 1: " in ended.stderr  # The progress bar.
    return [float(q) for q in re.findall(r"(?:examples/s,|before:) \S+ (\S+)", ended.stdout)]


# Each program, and each mode but plain, at least once without the heavy tests.
LIGHT = {("clicks", "half-async"), ("word2vec", "geo"), ("simnet", "async")}
# With the least quality. So little text has no WordSim score to speak of, but it is not NaN.
SMALL = {"clicks": (criteo, 0.9), "word2vec": (prose, -1), "simnet": (queries, 10)}


@pytest.mark.parametrize(
    ("program", "mode"),
    [
        pytest.param(program, mode, marks=() if (program, mode) in LIGHT else pytest.mark.heavy)
        for program in SMALL
        for mode in MODES
    ],
)
def test_a_few_steps_on_a_small_input(tmp_path, program, mode):
    make, least = SMALL[program]
    (tmp_path / "data").write_text(make())
    data = ["--data"] * (program != "simnet") + [tmp_path / "data"]
    *_, last = qualities(program, *data, "--mode", mode, "--epochs", "2", "--steps", "3")
    assert last > least


@pytest.mark.parametrize("mode", [pytest.param("plain", marks=pytest.mark.heavy), "sync"])
def test_training_stops_at_its_best_epoch(tmp_path, mode):
    (tmp_path / "data").write_text(noisy_criteo())
    flags = ["--data", tmp_path / "data", "--mode", mode, "--epochs", "30"]
    *rising, worse, last = qualities("clicks", *flags)
    assert worse < last == max(rising)


def test_dlrm_carries_on_after_a_kill_and_stops_at_its_best_epoch(tmp_path):
    (tmp_path / "data").write_text(noisy_criteo())
    program = [EXAMPLES / "dlrm.py", tmp_path / "data", tmp_path / "run", "--save-every=2"]
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *program, "--epochs=30"]
    with (
        sw.Server(fresh_url("shm")) as server,
        subprocess.Popen(command, env=environment(*server.urls), stdout=-1, text=True) as job,
    ):
        assert job.stdout.readline() == "starting in epoch 1, after 0 of its batches\n"
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        lines = [job.stdout.readline()]
        os.kill(int(ranks[-1]), signal.SIGKILL)
        lines += job.stdout.readlines()
    assert job.returncode == 0
    [resumed] = [line for line in lines if line.startswith("starting")]
    assert "epoch 1, after 0" not in resumed
    *rising, worse, last = (float(line.split()[-1]) for line in lines if "AUC" in line)
    assert worse < last == max(rising) > 0.6


def test_deepfm_learns_movielens():
    assert qualities("clicks")[-1] >= 0.775


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Makes a program's task from a file's bytes."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def task(program, data, name="data"):
        module = importlib.import_module(program)
        kind = getattr(module, {"clicks": "Clicks", "word2vec": "Words"}.get(program, "Matching"))
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return module.training.load(kind, tmp_path / name)

    return task


def from_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n") + "\r\n"


def test_criteos_fields_become_features_and_the_last_fifth_is_held_out(read):
    clean = read("clicks", criteo())
    assert (clean.items, clean.features) == (1600, 13 * 5 + 10 * 2 + 16 * 3)
    assert clean.clicked.tolist() == [int(line[0]) for line in criteo().splitlines()]
    for variant in (from_windows(criteo()), criteo().upper(), criteo().replace("\t7", "\t 7.0")):
        assert read("clicks", variant).ids.equal(clean.ids)


def test_texts_read_the_same_however_they_were_saved(read):
    clean, rows = read("simnet", queries()), csv.reader(queries().splitlines())
    assert clean.texts[0][:1] + clean.texts[0][4:5] == ["é", " é"]
    swapped = "".join(f'{category.upper()} ; "{text}";\n;;\n' for text, category in rows)
    for variant in (from_windows(queries()), queries().replace("é", "e\u0301"), swapped):
        assert read("simnet", variant).texts == clean.texts
    words = read("word2vec", prose())
    assert sorted(words.ids) == sorted(np.ravel(TOPICS))
    packed = read("word2vec", gzip.compress(from_windows(prose()).encode(), 1), "data.gz")
    np.testing.assert_array_equal(packed.text, words.text)


@pytest.mark.parametrize(
    ("program", "data", "message"),
    [
        ("clicks", "1,2,3\n", "line 1 has 1 tab-separated fields, not 40"),
        ("clicks", "\n2" + "\t" * 39, "line 2, field 1: '2' is not 0 or 1"),
        ("clicks", "1\t1,234" + "\t" * 38, "field 2: '1,234' is not an integer"),
        ("clicks", "1" + "\t" * 39 + "5.9e+12", "field 40: .* is not hexadecimal"),
        ("clicks", "", "need both labels"),
        (
            "simnet",
            "Report\ntext,category\n",
            "must name the columns text and category, not 'Report'",
        ),
        ("simnet", "text,category\nno, not quoted,b\n", "line 2"),
        ("simnet", "text,category\nalone\n", "'alone' has no category"),
        ("simnet", "text,category\n", "needs two categories"),
        ("simnet", "text,category\né,b\n".encode("cp1252"), "save it as UTF-8"),
        ("word2vec", "é".encode("utf-16"), "save it as UTF-8"),
        ("word2vec", "", "too little text"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, program, data, message):
    with pytest.raises(SystemExit, match=message):
        read(program, data)
