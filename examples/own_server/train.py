"""One rank of a job on server.cpp or server.py. It pulls each row towards a target of its own.

python train.py URL RANK WORLD
"""

import argparse
import dataclasses
import struct

import numpy as np
from numpy.typing import NDArray

from stepwire.transports import Connection, dial
from stepwire.wire import Header, Kind, pack

PULL, COMMIT, DIGEST = range(3)
DIM, KEYS, LEARNING_RATE = 16, 1000, 0.05
NUMBER = struct.Struct("<q")
TARGETS = np.random.default_rng(0).standard_normal((KEYS, DIM), np.float32)


def batch(rank: int, step: int) -> NDArray[np.uint64]:
    """Some keys repeat. In one step of ten nobody has any, as at the end of an epoch."""
    count = 0 if step % 10 == 5 else 256
    return np.random.default_rng([rank, step]).integers(0, KEYS, count, np.uint64)


def ask(server: Connection, operation: int, body: bytes = b"") -> bytes:
    server.send([NUMBER.pack(operation), body])
    reply = server.receive()
    if NUMBER.unpack_from(reply)[0]:
        raise SystemExit(f"the server refused: {reply[NUMBER.size :].decode()}")
    return reply[NUMBER.size :]


def train(url: str, rank: int, world: int, steps: int = 100, session: int = 1) -> str:
    """Returns the table's digest. Every rank of a job gives the same `session`."""
    header = Header(
        session=session, rank=rank, world=world, dim=DIM, learning_rate=LEARNING_RATE, divisor=world
    )
    with dial(url) as server:
        for step in range(steps):
            keys = batch(rank, step)
            rows = np.frombuffer(ask(server, PULL, keys.tobytes()), np.float32).reshape(-1, DIM)
            header = dataclasses.replace(header, step=step)
            ask(server, COMMIT, pack(header, keys, rows - TARGETS[keys]))  # It waits for all ranks.
        ask(server, COMMIT, pack(dataclasses.replace(header, kind=Kind.CLOSE)))
        return ask(server, DIGEST).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("rank", type=int)
    parser.add_argument("world", type=int)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--session", type=int, default=1, help="a new one for each job")
    print("digest", train(**vars(parser.parse_args())))
