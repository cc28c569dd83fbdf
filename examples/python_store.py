"""A small parameter server with storage of its own: momentum SGD, in Python dictionaries.

stepwire brings the transports, the merge and exactly-once steps. Run it, then connect to the URL
that it prints. Ctrl-C stops it.

    python examples/python_store.py shm://momentum
"""

import argparse
import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stepwire as sw

MOMENTUM = np.float32(0.5)
Keys = NDArray[np.uint64]
Floats = NDArray[np.float32]


class MomentumStore:
    """The server calls these four methods from one thread. Rows start at zero."""

    def __init__(self) -> None:
        self.dims: dict[str, int] = {}
        self.tables: dict[str, dict[int, Floats]] = {}  # A row's weights, and its velocity.

    def open(self, name: str, dim: int, settings: dict[str, Any]) -> int:
        self.dims[name], self.tables[name] = dim, {}
        return 0  # The steps that the table has already. A durable store would read this back.

    def pull(self, name: str, keys: Keys, initial: bool) -> Floats:
        table, absent = self.tables[name], np.zeros((2, self.dims[name]), np.float32)
        return np.stack([table.get(key, absent)[0] for key in keys.tolist()])

    def apply(self, name: str, keys: Keys, grads: Floats, step: int, lr: float) -> None:
        table = self.tables[name]
        for key, grad in zip(keys.tolist(), grads, strict=True):
            weights, velocity = table.setdefault(key, np.zeros((2, len(grad)), np.float32))
            velocity[:] = MOMENTUM * velocity + grad
            weights -= np.float32(lr) * velocity

    def close(self, name: str) -> None:
        print(f"{name!r} ends with {len(self.tables.pop(name))} rows")

    def count(self, name: bytes) -> bytes:
        """For `client.call("count", b"items")`. Handlers run on other threads than the store."""
        return b"%d" % len(self.tables[name.decode()])


def main() -> None:
    parser = argparse.ArgumentParser(description="A parameter server with Python storage.")
    parser.add_argument("url", nargs="+", help="shm://NAME or tcp://HOST:PORT")
    urls, store = parser.parse_args().url, MomentumStore()
    with (
        contextlib.suppress(KeyboardInterrupt),
        sw.Server(urls, store=store, handlers={"count": store.count}) as server,
    ):
        print("listening on", *server.urls, flush=True)
        server.wait()


if __name__ == "__main__":
    main()
