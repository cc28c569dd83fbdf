"""stepwire, through its public API, against `stepwire serve`. Arguments: WORKLOAD URL."""

import subprocess
import sys

import numpy as np

import stepwire as sw
from perf import harness
from perf.workloads import WORKLOADS, scatter

_FILL_ROWS = 1 << 17


def fill(name: str, url: str) -> None:
    """Gives every key the row that the peers start from: 0 - 1 * -row."""
    workload = WORKLOADS[name]
    rows = harness.initial_table(workload)
    with sw.connect(url) as client:
        table = client.table(name, workload.dim, optimizer=sw.SGD(1), initializer=sw.Zeros())
        with table.session() as session:
            for start in range(0, len(rows), _FILL_ROWS):
                part = rows[start : start + _FILL_ROWS]
                session.commit(scatter(np.arange(start, start + len(part))), -part)


def train(name: str, url: str, rank: int) -> None:
    workload = WORKLOADS[name]
    keys = [scatter(batch) for batch in harness.batches(workload, rank)]
    grads = workload.grads(rank)
    with sw.connect(url) as client:
        table = client.table(
            name, workload.dim, optimizer=sw.SGD(harness.LR), initializer=sw.Zeros()
        )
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
    command = [sys.executable, "-m", "stepwire", "serve", "--listen", listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().split()[-1]
            fill(name, url)
            harness.launch(*[(train, name, url, rank) for rank in range(WORKLOADS[name].world)])
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
