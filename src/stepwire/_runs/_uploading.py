"""Rank 0 gives a run's new tables their rows, and the other ranks wait for that very upload."""

import time
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stepwire._runs._binding import BROKEN, Binding
from stepwire._runs._claims import UNFINISHED, Claim, Run, Standing
from stepwire.client._client import Client, Dense, Table
from stepwire.client._dense import dense_settings
from stepwire.client._dense_layout import DenseLayout
from stepwire.client.repairs import _common_clock
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.store._settings import Optimizer
from stepwire.wire._errors import StepTimeout, StepwireError

_POLL_SECONDS = 0.05


class Source(Protocol):
    """A model's own values for one table."""

    @property
    def rows(self) -> int: ...

    def upload(self, table: Table, replace: bool) -> None: ...

    def is_in(self, table: Table) -> bool:
        """Whether an upload would change nothing."""


class DenseSource:
    def __init__(
        self, client: Client, name: str, values: NDArray[np.float32], optimizer: Optimizer
    ) -> None:
        self.binding = Binding[Dense](client, name, dense_settings(values.shape, optimizer))
        self._layout = DenseLayout(values.shape, self.binding.settings.dim)
        self._pieces, self.rows = self._layout.cut("values", values), self._layout.pieces

    def upload(self, table: Table, replace: bool) -> None:
        table.assign(self._layout.keys, self._pieces, replace=replace)

    def is_in(self, table: Table) -> bool:
        return np.array_equal(table.pull(self._layout.keys), self._pieces)


def establish(binding: Binding[Any], source: Source, run: Run, resumes: bool) -> None:
    """Leaves the table with this run's rows, unless it has been trained, imported or broken."""
    made_it = False
    try:
        remote = binding.find()
    except StepwireError as failure:
        if failure.code in BROKEN:
            _defer(binding, source, run, failure, resumes)
            return
        if failure.code != "unknown_table":
            raise
        remote, made_it = binding.find(binding.settings), True
    standing = Standing.of(remote)  # A plug-in store may give a new table rows and steps.
    is_leftover = _is_leftover(remote, standing)
    if is_leftover and resumes and standing.author == "connected" and run.world == 1:
        binding.join(run, binding.standing(), True)  # Its run may yet train it.
        return
    is_fresh = is_leftover or not (standing.step or standing.has_connected_rank)
    try:
        if is_leftover and _replace_leftover(binding, source, run, remote, standing):
            return
        if is_fresh:
            binding.open(remote)
        if is_fresh and not is_leftover:
            if not (rows := _rows(remote)):
                _upload(binding, source, run, remote, made_it, replace=False)
                return
            binding.is_imported = not standing.is_loaded
            if rows < source.rows:
                source.upload(Table(remote, binding.client), replace=False)
    except StepwireError as failure:
        if failure.code != "read_only":  # Otherwise the model only scores, with what is there.
            raise
    _take_as_it_is(binding, source, run, remote, standing, is_fresh, resumes)


def await_upload(
    binding: Binding[Any], source: Source, run: Run, resumes: bool, patience: float
) -> None:
    """Ranks start from different random weights, so only rank 0's count."""
    progress, deadline, fault = None, 0.0, None
    while True:
        try:
            standing = Standing.of(remote := binding.find())
            rows, claim = _rows(remote), standing.claim
            is_fresh = not (standing.step or standing.has_connected_rank)
            if claim and standing.is_claimed_by(run):
                is_there = claim.upload != UNFINISHED
            else:
                is_whole = not is_fresh or rows >= max(source.rows, 1)
                is_there = is_whole and not _is_leftover(remote, standing)
            if is_there:
                is_fresh = is_fresh or _is_leftover(remote, standing)
                _take_as_it_is(binding, source, run, remote, standing, is_fresh, resumes)
                return
            now, fault = (rows, standing.step), None
        except StepwireError as failure:
            if failure.code not in (*BROKEN, "unknown_table"):
                raise
            # A table looks broken for a moment while rank 0 replaces it.
            if failure.code in BROKEN and fault == failure.code:
                _defer(binding, source, run, failure, resumes)
                return
            now, fault = (0, 0), failure.code
        if now != progress:
            progress, deadline = now, time.monotonic() + patience
        elif time.monotonic() > deadline:
            late = StepTimeout(
                "timeout",
                f"table {binding.name!r} has had no upload from this run for {patience:g} s; "
                "rank 0 uploads it, so check that it calls distribute() too, and with the same job",
            )
            late.missing = [0]
            raise late
        time.sleep(_POLL_SECONDS)


def _rows(remote: RemoteTable) -> int:
    return sum(each.rows or 0 for each in remote.status())


def _is_leftover(remote: RemoteTable, standing: Standing) -> bool:
    """Whether the table has nothing but what some launch has uploaded."""
    if standing.claim is None or standing.claim.upload is None or standing.has_connected_rank:
        return False
    try:
        return standing.claim.upload in (
            UNFINISHED,
            _common_clock.version(remote, remote.cluster.deadline()),
        )
    except StepwireError as failure:
        if failure.code != "step_mismatch":  # Otherwise steps have reached some shards.
            raise
        return False


def _replace_leftover(
    binding: Binding[Any], source: Source, run: Run, remote: RemoteTable, standing: Standing
) -> bool:
    """Returns False if the table is just as this run would make it."""
    claim, table = standing.claim, Table(remote, binding.client)
    assert claim is not None
    wanted = binding.settings if claim.made_it else binding.wanted_of(remote.settings)
    is_whole = claim.upload != UNFINISHED
    if is_whole and not remote.settings.differences(wanted) and source.is_in(table):
        if run.world == 1 or claim.run == run.id:
            return False
        binding.open(remote)
        Claim(run.id, claim.upload, claim.made_it).write(remote)
        binding.join(run, binding.standing(), True)
        return True
    if is_whole and run.world > 1 and claim.run == run.id:
        raise ValueError(
            f"table {binding.name!r} has other rows or settings from an earlier launch, which the "
            "other ranks cannot tell from this one; give each launch a job of its own, or "
            "client.drop() the tables"
        )
    if standing.has_session:
        table.abort()
    if claim.made_it:
        try:
            binding.client.drop(binding.name)
            remote = binding.find(wanted)
        except StepwireError as failure:
            if failure.code != "unsupported":  # Otherwise it is a plug-in store's, and stays.
                raise
    _upload(binding, source, run, remote, claim.made_it, replace=True)
    return True


def _upload(
    binding: Binding[Any],
    source: Source,
    run: Run,
    remote: RemoteTable,
    made_it: bool,
    replace: bool,
) -> None:
    binding.open(remote)
    Claim(run.id, UNFINISHED, made_it).write(remote)
    source.upload(table := Table(remote, binding.client), replace)
    Claim(run.id, table.version, made_it).write(remote)
    binding.join(run, binding.standing(), True)


def _take_as_it_is(
    binding: Binding[Any],
    source: Source,
    run: Run,
    remote: RemoteTable,
    standing: Standing,
    is_fresh: bool,
    resumes: bool,
) -> None:
    try:
        binding.open(remote)
    except StepwireError as mismatch:
        _defer(binding, source, run, mismatch, resumes or is_fresh)
    binding.join(run, standing, is_fresh or resumes)


def _defer(
    binding: Binding[Any], source: Source, run: Run, failure: StepwireError, is_final: bool
) -> None:
    if is_final and failure.code == "config_mismatch":
        raise failure
    binding.start_afresh = partial(_start_afresh, binding, source)
    binding.join(run, None, False)


def _start_afresh(binding: Binding[Any], source: Source) -> None:
    binding.client.drop(binding.name)
    _upload(binding, source, binding.run, binding.find(binding.settings), True, replace=True)
