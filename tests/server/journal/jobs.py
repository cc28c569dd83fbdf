"""Work whose result depends on everything that a server has to recover."""

import numpy as np

import stepwire as sw
from stepwire.testing._reference import batch

TABLES = {
    "plain": {"dim": 48, "optimizer": sw.Adam(0.05)},
    "fleeting": {
        "dim": 5,
        "optimizer": sw.GroupAdagrad(0.1, l21=0.01),
        "admission": sw.MinCount(2),
        "evict_after": 4,
    },
}


def tables(client):
    return [client.table(name, **settings) for name, settings in TABLES.items()]


def step(sessions, rank):
    """Gradients depend on the rows pulled, so a step that is lost or doubled changes all after."""
    for session, settings in zip(sessions, TABLES.values(), strict=True):
        number = session.step
        keys, noise = batch(rank, number, settings["dim"], rows=150, universe=400)
        grads = session.pull(keys) + noise
        assert session.submit(keys, grads, lr=0.1 / (1 + number % 3)).step == number


def train(client, steps):
    sessions = [table.session() for table in tables(client)]
    for _ in range(steps):
        step(sessions, 0)
    for session in sessions:
        session.close()


def edit(client):
    for table in tables(client):
        table.assign(np.arange(390, 410), np.full((20, table.dim), 0.5, np.float32))
        table.delete(np.arange(0, 400, 7))


def state(client):
    return [(table.step, len(table), table.digest()) for table in tables(client)]


def undisturbed(*work):
    """The state after each of `work`, a function of a client, in turn."""
    with sw.connect("local://") as client:
        for each in work:
            each(client)
        return state(client)
