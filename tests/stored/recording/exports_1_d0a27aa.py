"""Run with commit d0a27aa: `python -m tests.stored.recording.exports_1_d0a27aa DIRECTORY`."""

import numpy as np

import stepwire as sw
from stepwire.cli import main
from tests.stored import jobs
from tests.stored.recording import common

FILES = {
    "safetensors": "items.safetensors",
    "parquet": "items.parquet",
    "tensorflow": "items.ckpt",
    "paddle-text": "items.txt",
    "selected-rows": "items.rows",
}


def record(folder, client, url):
    items, users = client.table("items", 3), client.table("users/é", 2)
    tower = client.dense("tower", [[1.0, 2.0], [3.0, 4.0]])
    jobs.train(client, [items, users, tower], 2)
    items.assign([2**63], [[-0.0, 1e-45, np.finfo(np.float32).max]])
    for kind, file in FILES.items():
        assert main(["export", "items", str(folder / file), "--format", kind, "--server", url]) == 0
    assert main(["export", "--all", str(folder / "all"), "--server", url]) == 0
    rows = {table.name: jobs.rows_of(table) for table in (items, users)}
    common.write_values(folder, {"files": FILES, "rows": rows, "tower": tower.pull().tolist()})


if __name__ == "__main__":
    with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
        record(common.target("exports_1_d0a27aa"), client, server.urls[0])
