"""Run with commit e34e811: `python -m tests.stored.recording.log_1_e34e811 DIRECTORY`.

The script writes a data directory with every kind of record of format 1.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stepwire as sw

KEYS = np.arange(-3, 9)


def grads(step, dim):
    return np.random.default_rng(step).standard_normal((len(KEYS), dim), np.float32)


def main(target, scratch):
    data, url = scratch / "data", "shm://make-fixture"
    with sw.connect("local://") as other:
        other.table("loaded", 2, optimizer=sw.Adagrad(0.1)).session().commit(KEYS, grads(0, 2))
        other.save(scratch / "saved")
    with sw.Server(url, data_dir=data, limits=sw.Limits(log_bytes=1)), sw.connect(url) as client:
        items = client.table(
            "items", 3, optimizer=sw.Adam(), admission=sw.MinCount(2), evict_after=9
        )
        ranks = [items.session(rank, 2, job="fixture") for rank in range(2)]
        while not (data / "log-0000000003").exists():  # The first compaction finds no rows.
            ranks[0].submit(KEYS, grads(ranks[0].step, 3))
            ranks[1].commit(KEYS[:4] + ranks[1].step % 20, grads(1, 3)[:4])
        while len(list(data.glob("log-*"))) > 1:
            time.sleep(0.01)
    with sw.Server(url, data_dir=data), sw.connect(url) as client:
        items = client.table("items")
        ranks = [items.session(rank, 2, job="fixture") for rank in range(2)]
        ranks[0].close()
        ranks[1].commit(KEYS, grads(2, 3))
        items.assign([100, 101], np.ones((2, 3)))
        items.delete([0, 100])
        client.load(scratch / "saved")
        counts = client.table("counts", 1, optimizer=sw.SGD(1))
        for mode in (sw.Async(), sw.Geo(every=1)):
            with counts.session(mode=mode) as session:
                session.commit(KEYS, grads(3, 1))
        counts.session()
        counts.abort()
        tables = map(client.table, ("items", "loaded", "counts"))
        print({table.name: (table.step, table.digest()) for table in tables})
    shutil.copytree(data, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
