"""Commit payloads, through `unpack` and a `Coordinator`. A piece is a flag and a payload.

The error code must be the protocol's, and `pack` must give the same bytes back.
"""

import math
import struct

import numpy as np

from stepwire import StepwireError
from stepwire.coordinator import Coordinator
from stepwire.wire import Header, Kind, pack, unpack
from tests.fuzz import pieces

RAW = 1


def verdict(payload):
    """The code that docs/internals/protocol.md asks for."""
    if len(payload) < 56:
        return "truncated"
    session, step, rank, world, dim, rows, chunk, chunks, kind, rate, divisor, version = (
        struct.unpack_from("<Qq7IfII", payload)
    )
    if not (
        (session > 0 and step >= 0 and version == 1 and kind <= 3)
        and (rank < world <= 65536 and 1 <= dim <= 65536 and chunk < chunks <= 1 << 20)
        and (0 <= rate < math.inf and divisor in (1, world))
    ):
        return "bad_header"
    return "bad_size" if len(payload) != 56 + rows * (8 + 4 * dim) or (rows and kind) else None


def run(data, folder):
    applied, accepted = [], True
    coordinator = Coordinator(lambda _, *step: applied.append(step), held_bytes=1 << 16)
    for flags, payload in pieces.heads("B", pieces.split(data)):
        payload = payload if flags & RAW else pieces.with_whole_rows(payload)
        # Unlike bytes, an array has no zero after its end to hide a read there from ASan.
        exact, code = np.frombuffer(payload, np.uint8).copy(), None
        try:
            assert pack(*unpack(exact)) == payload
        except StepwireError as refusal:
            code = refusal.code
        assert code == verdict(payload)
        try:
            coordinator.exchange("table", exact)
        except StepwireError as refusal:
            code, accepted = refusal.code, False
        else:
            code = None
        assert code == verdict(payload) if verdict(payload) else code != "apply_failed"
    for keys, grads, header in applied:
        assert len(set(keys.tolist())) == len(keys) > 0
        assert grads.shape == (len(keys), header.dim)
        assert np.isfinite(grads).all()
    return accepted


def seeds(folder):
    def piece(dim, keys=(), **fields):
        return b"\0" + pack(Header(session=7, dim=dim, **fields), keys, np.ones((len(keys), dim)))

    for dim in (1, 3, 8):
        yield pieces.join([piece(dim, [1, 2, 1]), piece(dim, step=1), piece(dim, kind=Kind.CLOSE)])
    ranks = [{"rank": rank, "world": 2, "divisor": 2} for rank in range(2)]
    yield pieces.join(
        [piece(2, [5, 6 + n], chunk=n, chunks=2, **rank) for rank in ranks for n in (1, 1, 0)]
        + [piece(2, kind=kind, **rank) for kind in (Kind.QUERY, Kind.CLOSE) for rank in ranks]
    )
