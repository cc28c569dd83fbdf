"""One rank, in an executor's Python worker."""

import os
import secrets
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow
from pyspark import TaskContext, cloudpickle

import stepwire as sw
from stepwire.spark._batches import Batches, spool
from stepwire.spark._meter import Meter
from stepwire.spark._reporter import Reporter
from stepwire.spark._tracker import Failure, Report

RESULT_SCHEMA = "rank int, result binary"
_REPORT_SECONDS_MIN = 0.2
_REPORTS_A_SECOND_MAX = 500  # All ranks share this rate, since the driver answers in Python.
# What a rank raises because another has aborted the session, or the driver has stopped it.
_ECHOES = ("session_failed", "closed")
_pickle: Callable[[Any], bytes] = cloudpickle.dumps


@dataclass(frozen=True)
class Access:
    urls: list[str]
    token: str | None = field(repr=False)
    timeout: float

    def connect(self) -> sw.Client:
        return sw.connect(self.urls, self.timeout, token=self.token)


@dataclass(frozen=True)
class Task:
    """These fields travel in the task's code, which Spark, unlike its settings, never shows."""

    fn: Callable[[Batches, sw.Client, int, int], Any]
    columns: list[str]
    world: int
    batch_size: int
    epochs: int
    servers: Access
    driver: Access
    accumulators: dict[str, Any]
    may_retry: bool
    retry: int
    resume_step: int
    # The driver fills these two in, since executors do not have its environment.
    named_job: str | None = field(default_factory=lambda: os.environ.get("STEPWIRE_JOB"))
    drawn_job: str = field(default_factory=lambda: f"spark-{secrets.token_hex(8)}")

    def job(self, mode: object) -> str | None:
        # Outside Sync a job has its ranks' counts, so a restart under a new one would double them.
        return self.named_job or (self.drawn_job if mode in (None, sw.Sync()) else None)

    def train(self, arriving: Iterator[Any]) -> Iterator[Any]:
        context = TaskContext.get()
        assert context is not None
        rank, meter, result = context.partitionId(), Meter(), None
        with self.driver.connect() as driver:
            report = Report(rank, context.taskAttemptId(), self.retry)
            reporter = Reporter(driver, report, meter, self.may_retry)
            try:
                with reporter.kept_up(max(_REPORT_SECONDS_MIN, self.world / _REPORTS_A_SECOND_MAX)):
                    result = _pickle(self._call_fn(arriving, rank, meter, reporter))
            except BaseException as failure:  # The driver raises any failure of a rank.
                is_echo = isinstance(failure, sw.StepwireError) and failure.code in _ECHOES
                reporter.report.failure = Failure(_printable(traceback.format_exc()), is_echo)
            reporter.report.ended = True
            reporter.send()
        for name, amount in meter.sums().items():
            self.accumulators[name].add(amount)
        columns = [pyarrow.array([rank], pyarrow.int32()), pyarrow.array([result], "binary")]
        yield pyarrow.record_batch(columns, names=["rank", "result"])

    def _call_fn(self, arriving: Iterator[Any], rank: int, meter: Meter, reporter: Reporter) -> Any:
        table = spool(arriving, self.columns)
        with self.servers.connect() as client:
            reporter.client, reporter.report.rows = client, table.num_rows
            with meter.timing("wait_seconds"):
                reporter.wait_for_all()
            meter.watch(client, reporter, self.job)
            batches = Batches(table, self.batch_size, self.epochs, meter, reporter.check)
            batches.resume_step = self.resume_step
            return self.fn(batches, client, rank, self.world)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[-100_000:]
