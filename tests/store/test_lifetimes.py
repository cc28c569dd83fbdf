"""Admission and eviction."""

import numpy as np
import pytest

import stepwire as sw
from stepwire.wire import Header, pack


def counting_table(client, name="counts", **settings):
    """A row counts the gradients that it has been given."""
    return client.table(name, 1, optimizer=sw.SGD(1), initializer=sw.Zeros(), **settings)


def carry(session, keys):
    session.commit(keys, -np.ones((len(keys), 1), np.float32))


def test_min_count_admits_in_the_third_step_and_trains_on_it(client):
    table = counting_table(client, admission=sw.MinCount(3))
    seen = []
    with table.session() as session:
        for keys in ([7, 7, 7], [8], [7], [7, 7], [7]):
            carry(session, keys)
            seen.append((len(table), table.pull(7).item()))
    assert seen == [(0, 0), (0, 0), (0, 0), (1, 2), (1, 3)]


def test_a_resent_step_does_not_count_twice(client):
    table = counting_table(client, admission=sw.MinCount(3))
    for step in range(3):
        assert len(table) == 0
        payload = pack(Header(session=1, step=step, dim=1, learning_rate=1), [7], [[-1.0]])
        assert client.exchange("counts", payload) == step
        digest = table.digest()
        assert (client.exchange("counts", payload), table.digest()) == (step, digest)
    assert table.pull(7) == 1


def test_probability_admits_its_share_in_each_step(client):
    table = counting_table(client, admission=sw.Probability(0.1))
    with table.session() as session:
        for share in (0.1, 0.19, 0.271):
            carry(session, np.arange(100_000))
            assert len(table) == pytest.approx(share * 100_000, abs=500)


@pytest.mark.parametrize("admission", [None, sw.MinCount(2), sw.Probability(0.5)], ids=repr)
def test_reading_unseen_keys_changes_nothing(client, admission):
    table = client.table("items", 4, admission=admission, evict_after=5)
    unseen = np.arange(1000, 101_000)
    with table.session() as session:
        for _ in range(2):
            session.commit(np.arange(100), np.ones((100, 4)))
        before = len(table), table.step, table.digest(), client.stats()[0]["bytes"]
        assert not table.pull(unseen, missing="zeros").any()
        assert (session.pull(unseen) == table.pull(unseen)).all()
    after = len(table), table.step, table.digest(), client.stats()[0]["bytes"]
    assert after == before


def test_a_row_is_absent_from_exactly_the_step_that_it_expires(client):
    table = counting_table(client, evict_after=3)
    empty, seen = table.digest(), []
    with table.session() as session:
        for keys in ([7], [], [], [7], [], [], [], [7]):
            carry(session, keys)
            seen.append((table.pull(7).item(), len(table), table.digest() == empty))
    assert seen == [(1, 1, False)] * 3 + [(2, 1, False)] * 3 + [(0, 0, True), (1, 1, False)]


@pytest.mark.parametrize(("min_count", "evict_after"), [(1, 1), (1, 7), (3, 8), (2, None)])
def test_steps_assigns_and_deletes_equal_a_plain_model(client, min_count, evict_after):
    """With enough keys that the index splits, and expired rows outlive their sweep."""
    table = counting_table(client, admission=sw.MinCount(min_count), evict_after=evict_after)
    rng, everything = np.random.default_rng(0), np.arange(40_000)
    counts, values, touched = (np.zeros(len(everything), int) for _ in range(3))
    with table.session() as session:
        for clock in range(1, 61):
            keys = rng.choice(everything, rng.choice([0, 5, 9000]), replace=False)
            carry(session, keys)
            counts[keys] += 1
            values[keys] += counts[keys] >= min_count
            touched[keys] = clock
            gone = clock - touched >= (evict_after or np.inf)
            counts[gone] = values[gone] = 0
            assigned, deleted = rng.choice(everything, (2, 300))
            table.assign(assigned, np.full((300, 1), 100.0))
            counts[assigned], values[assigned], touched[assigned] = min_count, 100, clock
            table.delete(deleted)
            counts[deleted] = values[deleted] = 0
            np.testing.assert_array_equal(table.pull(everything)[:, 0], values)
            assert len(table) == np.count_nonzero(values)
    listed = np.concatenate([keys for keys, _ in table.batches()])
    assert sorted(listed) == list(np.flatnonzero(values))


def test_an_endless_stream_of_new_keys_levels_off(client):
    table = client.table("stream", 8, admission=sw.MinCount(2), evict_after=20)
    sizes = []
    with table.session() as session:
        for step in range(600):
            session.commit(np.arange(2000) + 1000 * step, np.ones((2000, 8), np.float32))
            sizes.append(client.stats()[0]["bytes"])
    assert len(table) == 20_000
    assert sizes[-1] < 1.15 * sizes[200]
