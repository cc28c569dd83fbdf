"""stepwire, through its public API, against `stepwire serve`. Arguments: WORKLOAD URL."""

import sys

import numpy as np

import stepwire as sw
from perf import harness
from perf.workloads import WORKLOADS, scatter


def open_table(client: sw.Client, name: str) -> sw.Table:
    return client.table(name, WORKLOADS[name].dim, optimizer=sw.SGD(harness.LR))


def fill(name: str, url: str) -> None:
    """Gives every key the row that the peers start from."""
    rows = harness.initial_table(WORKLOADS[name])
    with sw.connect(url) as client:
        open_table(client, name).assign(scatter(np.arange(len(rows))), rows)


def train(name: str, url: str, rank: int) -> None:
    workload = WORKLOADS[name]
    keys = [scatter(batch) for batch in harness.batches(workload, rank)]
    grads = workload.grads(rank)
    with sw.connect(url) as client:
        table = open_table(client, name)
        with table.session(rank, workload.world) as session:

            def step(batch: int) -> None:
                session.pull(keys[batch])
                if name != "fetch":
                    session.commit(keys[batch], grads)

            times = harness.timed(step, name)
        if rank == 0:
            everything = table.pull(scatter(np.arange(workload.universe)))
            harness.assert_close(everything, harness.reference(name))
            harness.report(times)


def main(name: str, listen: str) -> None:
    with harness.serving(listen) as (_, url):
        fill(name, url)
        harness.launch(*[(train, name, url, rank) for rank in range(WORKLOADS[name].world)])


if __name__ == "__main__":
    main(*sys.argv[1:])
