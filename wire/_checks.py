"""Checks on arguments, with messages that name them."""

import math
import numbers
import operator
from typing import Any

from stepwire.wire._messages import NAME_CHARACTERS_MAX

FLOAT32_MAX = 3.4028234663852886e38


def integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}")
    return operator.index(value)


def number(name: str, value: Any, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX) -> float:
    is_scalar_array = getattr(value, "ndim", None) == 0 and hasattr(value, "__float__")
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar_array):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return float(value)


def seconds(value: Any) -> float:
    """A timeout. Infinity is allowed, for those who ask for it by name."""
    return number("timeout", value, 0, math.inf)


def label(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not 1 <= len(value) <= NAME_CHARACTERS_MAX:
        raise ValueError(
            f"{name} must have 1 to {NAME_CHARACTERS_MAX} characters, not {len(value)}"
        )
    value.encode()  # A lone surrogate raises a ValueError here, and not half-way through a request.
    return value
