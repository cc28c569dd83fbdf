"""A parameter server whose rows are in SQLite, trained by SGD from zeros.

Kill it at any moment and start it again, and the running job carries on.

    python examples/sqlite_store.py rows.db shm://durable
"""

import argparse
import contextlib
import sqlite3
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS tables (name PRIMARY KEY, clock DEFAULT 0, state);
CREATE TABLE IF NOT EXISTS rows (name, key, weights, PRIMARY KEY (name, key));
"""


def signed(keys: Keys) -> list[int]:
    """SQLite's integers have a sign."""
    return [int(key) for key in keys.view(np.int64)]


class SqliteStore(sw.Store):
    def __init__(self, path: str) -> None:
        self.db = sqlite3.connect(path, check_same_thread=False)  # The threads take turns.
        self.db.executescript(SCHEMA)
        self.dims: dict[str, int] = {}

    def open(self, name: str, dim: int, settings: dict[str, Any]) -> int:
        if settings["optimizer"]["type"] != "SGD":
            raise ValueError("this store has only SGD")
        self.dims[name] = dim
        with self.db:
            self.db.execute("INSERT OR IGNORE INTO tables (name) VALUES (?)", [name])
        return int(self.db.execute("SELECT clock FROM tables WHERE name = ?", [name]).fetchone()[0])

    def pull(self, name: str, keys: Keys, initial: bool) -> Floats:
        rows = np.zeros((len(keys), self.dims[name]), np.float32)
        query = "SELECT weights FROM rows WHERE name = ? AND key = ?"
        for row, key in zip(rows, signed(keys), strict=True):
            for (weights,) in self.db.execute(query, [name, key]):
                row[:] = np.frombuffer(weights, np.float32)
        return rows

    def apply(self, name: str, keys: Keys, grads: Floats, step: int, lr: float) -> None:
        with self.db:  # One transaction, so the clock always says which steps the rows have.
            self._write(name, keys, self.pull(name, keys, True) - np.float32(lr) * grads, "REPLACE")
            self.db.execute("UPDATE tables SET clock = ? WHERE name = ?", [step + 1, name])

    def close(self, name: str) -> None:
        del self.dims[name]

    def assign(self, name: str, keys: Keys, rows: Floats, replace: bool) -> None:
        with self.db:
            self._write(name, keys, rows, "REPLACE" if replace else "IGNORE")

    def delete(self, name: str, keys: Keys) -> None:
        with self.db:
            pairs = [(name, key) for key in signed(keys)]
            self.db.executemany("DELETE FROM rows WHERE name = ? AND key = ?", pairs)

    def count_rows(self, name: str) -> int:
        [(count,)] = self.db.execute("SELECT count(*) FROM rows WHERE name = ?", [name])
        return int(count)

    def save_state(self, name: str, state: bytes) -> None:
        with self.db:
            self.db.execute("UPDATE tables SET state = ? WHERE name = ?", [state, name])

    def list_tables(self) -> dict[str, bytes]:
        return dict(self.db.execute("SELECT name, state FROM tables WHERE state IS NOT NULL"))

    def _write(self, name: str, keys: Keys, rows: Floats, if_there: str) -> None:
        entries = [(name, key, row.tobytes()) for key, row in zip(signed(keys), rows, strict=True)]
        self.db.executemany(f"INSERT OR {if_there} INTO rows VALUES (?, ?, ?)", entries)


def main() -> None:
    parser = argparse.ArgumentParser(description="A parameter server on SQLite.")
    parser.add_argument("database", help="a file, which is created if it is missing")
    parser.add_argument("url", nargs="+", help="shm://NAME or tcp://HOST:PORT")
    options = parser.parse_args()
    with (
        contextlib.suppress(KeyboardInterrupt),
        sw.Server(options.url, store=SqliteStore(options.database)) as server,
    ):
        print("listening on", *server.urls, flush=True)
        server.wait()


if __name__ == "__main__":
    main()
