"""The fingerprints of a part, against the recipe in docs/internals/protocol.md."""

import struct
from pathlib import Path

from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.checkpoint._columns import fingerprints

FIXTURE = Path(__file__).parents[1] / "stored/checkpoint_1_44e2c46"


def mix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_fingerprints_follow_the_protocols_recipe():
    def fold(seed, floats):
        words = struct.unpack(f"<{len(floats)}I", floats.tobytes())
        return mix64(seed + sum(mix64(seed + (i << 32 | word)) for i, word in enumerate(words, 1)))

    parts = [file.read() for file in Checkpoint(FIXTURE / "delta").tables["items"].files]
    part = next(each for each in parts if min(each.sizes) > 0)
    seeds = [mix64(int(t) + 0x9E3779B97F4A7C15) for t in [*part.touched, *part.counter_touched]]
    rows = zip(seeds, part.values, part.slots, strict=False)
    counters = zip(seeds[len(part.keys) :], part.counts.tolist(), strict=True)
    assert fingerprints(part)[1].tolist() == [
        *(fold(fold(seed, values), slots) | 1 for seed, values, slots in rows),
        *((mix64(seed + count) << 2 | 2) % 2**64 for seed, count in counters),
        *[0] * len(part.deleted),
    ]
