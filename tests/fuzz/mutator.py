"""Changes that keep an input well formed, where libFuzzer's own mostly break its JSON."""

import random
import re

from tests.fuzz import pieces

_EDGES = [0, 1, 2, 3, *(2**bits + by for bits in (7, 16, 20, 31, 32, 63, 64) for by in (-1, 0, 1))]
_NUMBERS = [*map(str, _EDGES), "-1", "-0.0", "0.5", "1e-46", "3e38", "1e39", "1e999", "9" * 5000]
_VALUES = [
    *("null", "true", "false", "[]", "{}", "[0]", '""', '"\\u0000"', '"\\ud800"', '"\\u00e9"'),
    *('"sync"', '"async"', '"half_async"', '"geo"', '"sum"', '"mod"', '"BF16"', '"U32"'),
    *(f'"{"x" * 300}"', "[" * 1200 + "]" * 1200, *_NUMBERS),
]
_FLOATS = [0x7F800000, 0x7FC00000, 0x7F7FFFFF, 0xFF7FFFFF, 0x3F800000]
_NUMBER = re.compile(rb"(?<![\w.])-?[0-9][0-9.e-]*")
_VALUE = re.compile(rb'(?<=[:,\[])(?:"[^"]*"(?!:)|[-\w.]+|\[[^][]*\]|\{[^{}]*\})')


def mutate(data, size_max, seed, mutate_bytes):
    """`mutate_bytes(data, size_max)` is libFuzzer's."""
    rng, parts = random.Random(seed), pieces.split(data)
    at = rng.randrange(len(parts))
    part = parts[at]
    match rng.randrange(10):
        case 0:
            parts.insert(rng.randrange(len(parts) + 1), part)
        case 1:
            del parts[at]
        case 2:
            parts.insert(rng.randrange(len(parts)), parts.pop(at))
        case 3 | 4 if numbers := list(_NUMBER.finditer(part)):
            parts[at] = _replace(rng.choice(numbers), rng.choice(_NUMBERS).encode())
        case 5 if values := list(_VALUE.finditer(part)):
            others = [rng.choice(_VALUES).encode(), rng.choice(_VALUE.findall(data))]
            parts[at] = _replace(rng.choice(values), rng.choice(others))
        case 3 | 6 if len(part) >= 8:
            width, start = rng.choice([4, 8]), rng.randrange(len(part) - 7)
            word = rng.choice(_EDGES + _FLOATS) % 256**width
            parts[at] = part[:start] + word.to_bytes(width, "little") + part[start + width :]
        case _:
            parts[at] = mutate_bytes(part, len(part) + 64)
    return pieces.join(parts)[:size_max]


def _replace(found, new):
    return found.string[: found.start()] + new + found.string[found.end() :]
