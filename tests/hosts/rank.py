"""A rank that trains as many steps as each line of its input says, and reports after each."""

import sys

import numpy as np

import stepwire as sw


def open_table(client):
    return client.table("items", 16, optimizer=sw.Adam(0.01))


def submit(session, rank):
    """The gradients depend on the rows, so a stale pull would show in the digest too."""
    keys = np.random.default_rng([rank, session.step]).integers(0, 5000, 2000)
    return session.submit(keys, session.pull(keys) - np.float32(rank + 1))


if __name__ == "__main__":
    rank = int(sys.argv[1])
    try:
        with sw.connect(timeout=90) as client:
            table = open_table(client)
            with table.session(rank, 2) as session:
                for line in sys.stdin:
                    for _ in range(int(line)):
                        pending = submit(session, rank)
                    print(pending.wait() + 1, flush=True)
            print(table.digest())
    except sw.StepwireError as failure:
        print(failure.code)
