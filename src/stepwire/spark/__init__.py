"""Trains in a Spark barrier stage, with a rank for each task. See docs/guides/spark.md."""

from stepwire.spark._batches import Batches
from stepwire.spark._meter import Stats
from stepwire.spark._run import Results, run

__all__ = ["Batches", "Results", "Stats", "run"]
