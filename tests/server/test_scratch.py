"""Scratch memory is shared between tables, counted, and given back."""

import numpy as np
import pytest

import stepwire as sw
from tests.hardening.usage import status
from tests.support.sites import Site, raises, until

MIB = 1 << 20
KEYS, GRADS = np.arange(500_000), np.ones((500_000, 4), np.float32)


@pytest.fixture
def site():
    with Site("shm") as made:
        yield made


def scratch(site):
    return site.client.stats()[0]["scratch_bytes"]


def test_refused_steps_on_many_tables_keep_the_scratch_of_one(site):
    pid = site.serve("--max-memory=4MiB").pid
    idle, counted = status(pid, "RssAnon"), []
    for number in range(8):
        session = site.client.table(f"t{number}", 4).session()
        session.pull(KEYS)
        with raises("out_of_memory"):
            session.commit(KEYS, GRADS)
        counted.append(scratch(site))
        assert status(pid, "RssAnon") - idle < max(counted) + 24 * MIB
    assert 40 * MIB < max(counted) < 100 * MIB

    with site.client.table("t0").session() as session:  # Small steps do not keep it alive.
        until(lambda: session.commit(KEYS[:10], GRADS[:10]) and scratch(site) < MIB)
    until(lambda: status(pid, "RssAnon") - idle < 8 * MIB)


def test_a_step_finds_its_rows_after_what_its_pull_found_was_given_back(site):
    tables = [site.client.table(name, 4, optimizer=sw.SGD(1)) for name in "ab"]
    sessions = [table.session() for table in tables]
    keys = [KEYS[:50_000], KEYS[:50_000][::-1]]
    for table, own in zip(tables, keys, strict=True):
        table.assign(own, own[:, None] * GRADS[:50_000])
    for step in range(3):
        for session in sessions:  # The same keys have other rows in each table.
            session.pull(KEYS[:40_000])
        if step == 1:
            until(lambda: scratch(site) < 100_000)
        for session in sessions:
            session.commit(KEYS[:40_000], GRADS[:40_000])
    for table in tables:
        assert (
            table.pull(KEYS[:50_000])[:, 0] == KEYS[:50_000] - 3 * (KEYS[:50_000] < 40_000)
        ).all()
