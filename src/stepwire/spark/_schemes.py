"""Deals a DataFrame's rows out to the ranks."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args

from pyspark.sql import functions as sql

Scheme = Literal[
    "disjoint_contiguous", "disjoint_round_robin", "disjoint_random", "overlap_reshuffle"
]
SCHEMES = get_args(Scheme)

_ID, _INDEX, _RANK, _ROUTE = (f"__stepwire_{name}" for name in ("id", "index", "rank", "route"))
# monotonically_increasing_id() has the partition above these bits, and the row's place in them.
_PLACE_BITS = 33
# The chance that this many numbers for each rank miss one is e ** -64.
_ROUTES_TRIED = 64


@contextlib.contextmanager
def dealt(df: Any, scheme: Scheme, world: int, seed: int) -> Iterator[tuple[Any, int]]:
    """A DataFrame whose partition r has rank r's rows in order, and how many rows `df` has."""
    # The frame is kept, so that the rows that were counted are the ones that are dealt.
    marked = df.withColumn(_ID, sql.monotonically_increasing_id()).persist()
    try:
        numbered, total = _number(marked)
        rank, order = _rank_and_order(scheme, world, total, seed)
        routed = numbered.withColumn(_RANK, rank).withColumn(
            _ROUTE, _look_up(_routes(df.sparkSession, world), sql.col(_RANK))
        )
        ordered = routed.repartition(world, _ROUTE).sortWithinPartitions(order, _INDEX)
        yield ordered.drop(_ID, _INDEX, _RANK, _ROUTE), total
    finally:
        marked.unpersist()


def rows_in_all(scheme: Scheme, world: int, total: int) -> int:
    return total * world if scheme == "overlap_reshuffle" else total


def _look_up(numbers: list[int], position: Any) -> Any:
    # The numbers go as one literal, since a list would cost a call into the JVM for each.
    return sql.from_json(sql.lit(json.dumps(numbers)), "array<bigint>")[position.cast("int")]


def _number(marked: Any) -> tuple[Any, int]:
    """Numbers the rows from 0 without bringing them into one partition."""
    partition = sql.shiftright(_ID, _PLACE_BITS)
    counts = dict(marked.groupBy(partition).count().collect())
    if not counts:
        raise ValueError("the DataFrame has no rows")
    starts = [0, *itertools.accumulate(counts.get(each, 0) for each in range(max(counts) + 1))]
    index = _look_up(starts, partition) + sql.col(_ID).bitwiseAND(2**_PLACE_BITS - 1)
    return marked.withColumn(_INDEX, index), starts[-1]


def _rank_and_order(scheme: Scheme, world: int, total: int, seed: int) -> tuple[Any, Any]:
    index = sql.col(_INDEX)
    shuffled = sql.xxhash64(index, sql.col(_RANK), sql.lit(seed))
    if scheme == "disjoint_contiguous":
        return sql.expr(f"{_INDEX} * {world} div {total}"), index
    if scheme == "disjoint_round_robin":
        return index % world, index
    if scheme == "disjoint_random":
        # Each `world` rows are dealt from a random rank on, which keeps the shares level.
        first = sql.pmod(sql.xxhash64(sql.expr(f"{_INDEX} div {world}"), sql.lit(seed)), world)
        return (index + first) % world, shuffled
    return sql.explode(sql.sequence(sql.lit(0), sql.lit(world - 1))), shuffled


def _routes(spark: Any, world: int) -> list[int]:
    """Returns, for each partition, a number that Spark's hash sends there."""
    tried = spark.range(world * _ROUTES_TRIED, numPartitions=1)
    found = dict(tried.groupBy(sql.pmod(sql.hash("id"), world)).min("id").collect())
    return [found[rank] for rank in range(world)]
