"""`stepwire save` and `load`."""

import os

import numpy as np
import pytest

import stepwire as sw
from tests.support.sites import fresh_url


def train(table, steps):
    with table.session() as session:
        for step in range(steps):
            session.commit([step, 100], np.ones((2, table.dim)))
    return table


def test_a_checkpoint_and_its_delta_go_to_other_servers(stepwire):
    items = train(stepwire.client.table("items", 2, optimizer=sw.Adam()), 2)
    stepwire.client.dense("bias", [1.0, 2.0])
    assert stepwire("save", "full") == "saved 2 tables at steps 0 to 2 to full\n"
    first = items.digest()
    train(items, 1)
    said = stepwire("save", "delta", "--base", "full", "--table", "items")
    assert said == "saved 1 table at step 3 to delta, as a delta\n"
    with sw.Server(fresh_url("shm")) as server, sw.connect(server.urls) as other:
        there = ["--server", server.urls[0]]
        assert stepwire("load", "full", *there) == "loaded 2 tables at steps 0 to 2 from full\n"
        assert (other.table("items").digest(), *other.dense("bias").pull()) == (first, 1, 2)
        os.rename("full", "moved")
        assert "its base ['../full'] is missing" in stepwire.fails("load", "delta", *there)
        assert "1 table at step 3" in stepwire("load", "moved", *there, "delta")
        assert other.table("items").digest() == items.digest() != first


def test_discard_old_makes_room(stepwire):
    with (
        sw.Server(fresh_url("shm"), max_memory=24 << 20) as small,
        sw.connect(small.urls) as client,
    ):
        there, table = ["--server", small.urls[0]], client.table("items", 256)
        table.assign(np.arange(14_000), np.ones((14_000, 256), np.float32))
        stepwire("save", "saved", *there)
        table.assign([0], np.zeros((1, 256)))
        assert "out_of_memory" in stepwire.fails("load", "saved", *there)
        stepwire("load", "saved", "--discard-old", *there)
        assert client.table("items").pull(0).all()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["save", "new", "--table", "nothing"], "there is no table 'nothing'"),
        (["save", "new", "--base", "nothing"], "no_checkpoint"),
        (["save", "saved", "--base", "saved"], "needs as a base"),
        (["save", "new", "--server", "local://"], "running server"),
        (["save", ""], "the path is empty"),
        (["load", "nothing"], "no_checkpoint"),
        (["load", "saved", "saved"], "is not a delta"),
        (["load", "saved", "--server", "local://"], "running server"),
        (["load", "saved", "--discard-old"], "table_in_use"),
    ],
)
def test_a_mistake_is_one_line_and_loses_nothing(stepwire, arguments, says):
    table = stepwire.fill("items", [1], [[1.0]])
    stepwire("save", "saved")
    with table.session() as session:
        session.commit([2], [[1.0]])
        assert says in stepwire.fails(*arguments)
    assert (os.listdir(), len(table)) == (["saved"], 2)
