"""Rows depend on neither the instruction set, the threads, the chunk size nor the version."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

import stepwire as sw
from stepwire.store._native import supported_kernels
from stepwire.testing._reference import batch
from tests.support.sites import Site, raises

OPTIMIZERS = [
    sw.SGD(0.1),
    sw.Adagrad(0.1),
    sw.RowwiseAdagrad(0.1),
    sw.Adam(0.1),
    sw.GroupAdagrad(0.1, l1=0.5, l2=0.1, l21=0.2),
    sw.GroupAdam(0.1, l1=0.05, l2=0.1, l21=0.05),
    sw.Ftrl(0.1, l1=0.5, l2=0.1),
    sw.AdamW(0.1),
    *(kind(0.1, weight_decay=0.3) for kind in (sw.SGD, sw.Adagrad, sw.RowwiseAdagrad, sw.Adam)),
]


# Recorded on x86-64. Another CPU, compiler or version that gives other bits has broken a promise.
PINNED = [
    "c3b837d1c09525b04c254964277ace7a",
    "e053c9aa016748f8cc7f6dc94d5be8b9",
    "42f4c948f6b3e15db5bb1a0ba3552414",
    "39db29ce9b50f40b42fffe2a6999e0ea",
    "9df32034dbff3278f30baa4d096ba17e",
    "9320efd9c35fb9308a159e434adb89ff",
    "d66f5f9f278c633f633e5221272067ad",
    "dd9ea2ec5543e297c6bea78d96abfc6d",
    "c4a399ce06822f052a4eff2b1ba12b35",
    "bd1a52be4d9c4e6d6483c803cdaa3400",
    "a9b2f0a4adbd4df136f202326fdddc02",
    "b993728ad9aa51328ddf8c3e407782c9",
]


def digests(*flags, env=None, dims=(1, 7, 16, 44, 45), rows=200):
    with Site("shm") as site:
        site.serve(*flags, env=env)
        found = []
        for optimizer in OPTIMIZERS:
            for dim in dims:
                initializer = sw.Normal(0.1) if dim % 2 else sw.Uniform(-0.1, 0.2)
                name = f"{len(found)}"
                table = site.client.table(name, dim, optimizer=optimizer, initializer=initializer)
                wire = "bfloat16" if dim == 45 else "float32"
                sessions = [table.session(rank, 3, wire=wire) for rank in range(3)]
                for step in range(4):
                    for rank, session in enumerate(sessions):
                        keys, noise = batch(rank, step, dim, rows, universe=2 * rows)
                        noise[::5] *= np.float32(1e-20)  # Squares become subnormal.
                        session.submit(keys, noise + session.pull(keys) * (step % 2))
                for session in sessions:
                    session.close()
                found.append(table.digest())
        assert len(set(found)) == len(found)
        return found


def test_vector_and_baseline_kernels_give_equal_bits():
    *wider, narrowest = supported_kernels()
    assert narrowest == "baseline"
    with open("/proc/cpuinfo") as cpu:
        assert ("avx2" in wider) == ("avx2" in cpu.read().split())
    baseline = digests(env={"STEPWIRE_KERNELS": "baseline"})
    for name in wider or ["baseline"]:
        assert digests(env={"STEPWIRE_KERNELS": name}) == baseline


def test_kernels_that_the_cpu_lacks_are_refused(monkeypatch):
    monkeypatch.setenv("STEPWIRE_KERNELS", "avx9")
    command = [sys.executable, "-m", "stepwire", "serve", "--listen", "tcp://127.0.0.1:0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "'baseline']" in ended.stderr) == (1, True)


def test_threads_and_chunk_size_do_not_matter():
    large = {"dims": [32], "rows": 9000}
    alone = digests("--threads=1", **large)
    assert digests("--threads=5", "--limit=chunk_bytes=5000", **large) == alone


def test_keys_that_threads_insert_are_each_there_once_also_around_refusals():
    rng, kept = np.random.default_rng(0), np.empty(0, np.int64)
    with Site("shm") as site:
        site.serve("--threads=5", "--max-memory=24MiB")
        table = site.client.table("t", 1)
        for _ in range(3):
            with raises("out_of_memory"):
                for _ in range(100):
                    keys = rng.integers(2**62, size=30_000)
                    table.assign(keys, keys[:, None] % 999 + 1.0)
                    kept = np.concatenate([kept, keys])
            assert not table.pull(keys, missing="zeros").any()
            assert (table.pull(kept)[:, 0] == kept % 999 + 1).all()
            table.delete(kept[::2])
            assert not table.pull(kept[::2], missing="zeros").any()
            kept = kept[1::2]
            assert len(table) == len(kept)


def mix64(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def draws(name, seed, key, count):
    """From the recipe in docs/internals/formats.md."""
    seed = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    stream = mix64(mix64((key + 0x9E3779B97F4A7C15) % 2**64) ^ int.from_bytes(seed, "little"))
    counters = [mix32((stream + n * 0x9E3779B9) % 2**32) for n in range(count)]
    return np.array([(mix32(counter ^ stream >> 32) >> 8) / 2**24 for counter in counters])


def test_initial_rows_follow_the_recipe(client):
    uniform = client.table("é", 300, initializer=sw.Uniform(0, 1, seed=7))
    assert uniform.pull(-1, missing="initial").tolist() == draws("é", 7, 2**64 - 1, 300).tolist()
    u = draws("normal", 0, 5, 600)
    want = 0.01 * np.sqrt(-2 * np.log(1 - u[::2])) * np.sin(np.pi * (u[1::2] - 0.5))
    got = client.table("normal", 300).pull(5, missing="initial")
    np.testing.assert_allclose(got, want, rtol=2e-6)


def test_initial_rows_have_their_distribution(client):
    keys = np.arange(20_000) << 32
    normal = client.table("n", 16, initializer=sw.Normal(2)).pull(keys, missing="initial") / 2
    moments = [np.mean(normal**power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.05)
    np.testing.assert_allclose(np.corrcoef(normal[1:].T, normal[:-1].T), np.eye(32), atol=0.04)
    narrow = sw.Uniform(1, 1.0000002)  # Rounding reaches the upper end here.
    assert client.table("u", 16, initializer=narrow).pull(
        keys, missing="initial"
    ).max() < np.float32(narrow.high)
    assert (client.table("c", 3, initializer=sw.Constant(4)).pull(1, missing="initial") == 4).all()


def test_the_digest_follows_the_recipe(client):
    table = client.table("t", 2, optimizer=sw.Adagrad(1, 0.5), admission=sw.MinCount(2))
    table.assign([3], [[1.0, -2.0]])
    with table.session() as session:
        session.commit([9], [[1.0, 1.0]])
    high = low = 0
    for key, words in {
        3: np.float32([1, -2, 0.5, 0.5]).view("u4").tolist(),
        9: [2**32 - 1, 1],
    }.items():
        seed = mix64(key + 0x9E3779B97F4A7C15)
        a, b = seed, seed ^ 2**64 - 1
        for position, word in enumerate(words, start=1):
            mixed = mix64((seed + (position << 32 | word)) % 2**64)
            a, b = (a + mixed) % 2**64, b ^ mixed
        high, low = high + mix64(a), low + mix64(b)
    assert table.digest() == f"{high % 2**64:016x}{low % 2**64:016x}"


@pytest.mark.parametrize(
    ("optimizer", "digest"), list(zip(OPTIMIZERS, PINNED, strict=True)), ids=repr
)
def test_every_machine_and_version_gives_these_bits(client, optimizer, digest):
    table = client.table("pinned", 21, optimizer=optimizer, admission=sw.Probability(0.7))
    with table.session() as session:
        for step in range(10):
            keys = np.arange(step, 100, 3)
            session.commit(keys, session.pull(keys) * np.float32(90) - np.float32(0.25))
    assert table.digest() == digest


@pytest.mark.parametrize(
    ("wire", "digest"),
    [
        ("float32", "df0cfcb7beb622b96aaaae50a2f841e9"),
        ("bfloat16", "047dc3a1b01c691f33ddf080479c70be"),
    ],
)
def test_ranks_that_repeat_keys_give_these_bits(client, wire, digest):
    table = client.table("pinned", 21, optimizer=sw.Adagrad(0.1))
    sessions = [table.session(rank, 3, wire=wire) for rank in range(3)]
    for step in range(5):
        for rank, session in enumerate(sessions):
            keys = np.arange(100 * 2**rank) ** 2 % (61 + step)
            session.submit(
                keys, session.pull(keys) * np.float32(90) - np.float32(keys[:, None] / 7)
            )
    for session in sessions:
        session.close()
    assert table.digest() == digest
