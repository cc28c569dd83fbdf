import numpy as np
import pytest

import stepwire as sw
from stepwire.testing._reference import assert_same_bits
from tests.support.sites import raises


def values(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


@pytest.mark.parametrize("shape", [(), (3,), (1024,), (70, 51), (2, 3, 70_000)])
def test_two_ranks_equal_numpy_on_any_shards(shape):
    digests = set()
    for shards in (1, 3):
        with sw.connect(["local://"] * shards) as client:
            want = values(shape)
            dense = client.dense("weights", want, optimizer=sw.SGD(0.5))
            with dense.session(0, 2) as first, dense.session(1, 2) as second:
                for step in range(3):
                    assert_same_bits(first.pull(), np.asarray(want))
                    a, b = values(shape, step + 1), values(shape, step + 9)
                    first.submit(a)
                    assert second.commit(b) == step
                    want = want - np.float32(0.5) * ((a + b) / np.float32(2))
            assert_same_bits(client.dense("weights").pull(), np.asarray(want))
            assert (dense.shape, dense.step) == (shape, 3)
            digests.add(dense.digest())
    assert len(digests) == 1


def test_pieces_spread_over_the_shards():
    with sw.connect(["local://"] * 3) as client:
        client.dense("weights", values((96, 64)))
        assert [status.rows for status in client.table("weights")._remote.status()] == [2, 2, 2]


def test_a_late_rank_does_not_undo_training(client):
    dense = client.dense("weights", np.zeros(3000), optimizer=sw.SGD(1))
    with dense.session() as session:
        session.commit(np.ones(3000))
    assert (client.dense("weights", np.zeros(3000), optimizer=sw.SGD(1)).pull() == -1).all()
    dense.assign(np.full(3000, 2.0))
    assert (dense.pull() == 2).all()


def test_an_upload_that_stopped_half_way_is_finished_and_never_read():
    with sw.connect("local://") as client:
        client.dense("weights", np.ones(3000))
        client.table("weights").delete([2])
        client._cluster.timeout = 0.3
        with raises("timeout", "2 of its 3 pieces"):
            client.dense("weights")
        client._cluster.timeout = 60
        assert client.dense("weights", np.full(3000, 5.0)).pull()[[0, -1]].tolist() == [1, 5]


def test_a_row_optimizer_sees_the_arrays_own_rows(client):
    dense = client.dense("weights", np.zeros((2, 3)), optimizer=sw.RowwiseAdagrad(1))
    with dense.session() as session:
        session.commit([[1.0] * 3, [100.0] * 3])
    np.testing.assert_allclose(dense.pull(), -np.ones((2, 3)), rtol=1e-6)


def test_mistakes(client):
    dense = client.dense("weights", np.ones((2, 3)))
    client.table("sparse", 6)
    with dense.session() as session, pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        session.commit(np.ones((3, 2)))
    with raises("config_mismatch", r"shape=\(2, 3\), not \(3, 2\)"):
        client.dense("weights", np.ones((3, 2)))
    with raises("config_mismatch", "not dense"):
        client.dense("sparse")
    with raises("not_finite"):
        client.dense("new", [np.nan])
    with pytest.raises(ValueError, match="needs some values"):
        client.dense("new", np.ones((0, 3)))
    with pytest.raises(ValueError, match="rows of 70,000"):
        client.dense("new", np.ones(70_000), optimizer=sw.GroupAdam())
    with raises("unknown_table"):
        client.dense("new")
