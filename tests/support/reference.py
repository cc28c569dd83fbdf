"""The numpy reference, from the shared suite."""

from stepwire.testing._reference import (
    LR,
    assert_rows,
    assert_same_bits,
    batch,
    expected_rows,
    make_table,
    merge,
    train,
)

__all__ = [
    "LR",
    "assert_rows",
    "assert_same_bits",
    "batch",
    "expected_rows",
    "make_table",
    "merge",
    "train",
]
