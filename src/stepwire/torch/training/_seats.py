"""One rank's session on all of a model's tables, opened when it is first needed.

A session is on the tables of one client, so a model with tables from several has one for each.
"""

import contextlib
import inspect
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import stepwire as sw
from stepwire._runs._binding import Binding
from stepwire._waits import in_slices
from stepwire._waits._locks import Condition
from stepwire.torch.training import _ranks

# The other ranks are told of an exception within this time, so a dead server cannot hold it up.
_COURTESY_SECONDS = 1.0
# A server notices within this time that a rank's machine has gone.
KEEPALIVE_SECONDS = 35.0
_RETRY_SECONDS = 0.2
PATIENCE_SECONDS = 60.0  # Our own waits take so long, unless the sessions are given a timeout.


def follows_a_dead_job() -> bool:
    """The ranks from before a restart may seem to be connected for a while."""
    counts = (
        os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    )
    return any(count != "0" for count in counts)


def check_options(rank: int, world: int, options: dict[str, Any]) -> None:
    """Checks the options now, because the sessions open much later, in the midst of a forward."""
    inspect.signature(sw.Table.session).bind(None, rank, world, **options)
    if not 0 <= rank < world:
        raise ValueError(f"rank must be from 0 to world - 1, but rank is {rank} and world {world}")
    if (wire := options.get("wire", "float32")) not in ("float32", "bfloat16"):
        raise ValueError(f"wire must be 'float32' or 'bfloat16', not {wire!r}")
    if not isinstance(
        mode := options.get("mode"), sw.Sync | sw.Async | sw.HalfAsync | sw.Geo | None
    ):
        raise TypeError(f"mode must be one of stepwire's modes, such as Async(), not {mode!r}")


class _Shared:
    """What deep copies of an optimizer have in common: they are the threads of one rank."""

    def __init__(self) -> None:
        self.sessions: dict[sw.Client, sw.ModelSession] = {}
        self.finished: set[Seats] = set()
        self.changed = Condition()


class Seats:
    def __init__(
        self, bindings: Sequence[Binding[Any]], rank: int, world: int, options: dict[str, Any]
    ) -> None:
        check_options(rank, world, options)
        mode = options.get("mode") or sw.Sync()
        self.rank = rank
        self.world, self.threads = world, mode.threads if isinstance(mode, sw.HalfAsync) else 1
        self.synchronous = isinstance(mode, sw.Sync)
        self.is_narrow = options.get("wire") == "bfloat16"
        self.queued = isinstance(mode, sw.Async | sw.Geo)  # Nobody waits for a step.
        self.averaged = self.synchronous and options.get("reduce", "mean") == "mean"
        self.bindings, self._options = bindings, {"rank": rank, "world": world, **options}
        # Outside Sync a job has its ranks' counts, so a restart under a new one would double them.
        self._follows_a_dead_job = False
        if self.synchronous and options.get("job") is None:
            self._options["job"] = _ranks.job_of_group(world)
            self._follows_a_dead_job = follows_a_dead_job()
        self.has_one_client = len({each.client for each in bindings}) == 1
        self._rules = [each.settings.optimizer for each in bindings]
        self.has_local_state = False
        self._is_awaited: bool | None = None
        self._is_done = False  # A job of one rank has closed, and left no half step.
        self._shared = _Shared()
        self._stepping_thread: int | None = None
        self.expect()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _stepping_thread=None)
        return twin

    def expect(self) -> None:
        """From now on other ranks and threads count on this one, even if it has no batches."""
        self._is_expected = self.world * self.threads > 1

    def source(self, binding: Binding[Any]) -> sw.ModelSession | sw.Client:
        """A forward that no step follows must take no seat, so the first reads with no session."""
        if self._shared.sessions or (not self._is_done and self._finds_its_seat()):
            return self.session(binding)
        client: sw.Client = binding.table.client
        return client

    def _finds_its_seat(self) -> bool:
        """A session that awaits this rank may have half a step, which only an open undoes.

        Several ranks also open at once, so that each hears if another fails.
        """
        if (first := self.bindings[0]).has_trained:
            return True
        if self._is_awaited is None:
            found = first.standing()
            is_vacant = not found.has_connected_rank or self.rank in found.absent_ranks
            is_ours = first.is_ours(found) and not first.is_in_another_run(found)
            self._is_awaited = (found.has_session or self.world > 1) and is_vacant and is_ours
        return self._is_awaited

    def session(self, table: Binding[Any]) -> sw.ModelSession:
        shared = self._shared
        if not shared.finished and (session := shared.sessions.get(table.client)):
            return session
        patience = self._options.get("timeout") or PATIENCE_SECONDS
        with shared.changed:
            others_close = partial(shared.changed.wait_for, lambda: self not in shared.finished)
            if not in_slices(others_close, time.monotonic() + patience):
                raise sw.StepTimeout(
                    "timeout",
                    f"after {patience:g} s, only {len(shared.finished)} of this rank's "
                    f"{self.threads} threads have closed their optimizers; all must, before one "
                    "trains again",
                )
            if not shared.sessions:
                shared.sessions = self._unless_altered(self._open())
            return shared.sessions[table.client]

    def _unless_altered(
        self, sessions: dict[sw.Client, sw.ModelSession]
    ) -> dict[sw.Client, sw.ModelSession]:
        """The groups and their schedulers have the old rule's rate. An open shows the new rule."""
        for binding, old in zip(self.bindings, self._rules, strict=True):
            table = binding.table
            if (type(table.optimizer), table.optimizer.lr) != (type(old), old.lr):
                failure = sw.StepwireError(
                    "config_mismatch",
                    f"table {table.name!r} has been altered from {old!r} to {table.optimizer!r}, "
                    "and this optimizer still has the old learning rate; make a new one",
                )
                for session in sessions.values():
                    session.__exit__(type(failure), failure, None)
                raise failure
        return sessions

    def _open(self, **changes: Any) -> dict[sw.Client, sw.ModelSession]:
        options: dict[str, Any] = self._options | changes
        found = [each.check_is_ours("train", self.has_local_state) for each in self.bindings]
        sessions = {
            client: self._open_on(client, options)
            for client in dict.fromkeys(each.client for each in self.bindings)
        }
        for binding, standing in zip(self.bindings, found, strict=True):
            binding.claim(standing)
        self._is_done = False
        self._options.pop("step", None)  # `step` says where the job starts, and not each epoch.
        return sessions

    def _open_on(self, client: sw.Client, options: dict[str, Any]) -> sw.ModelSession:
        tables = [each.table for each in self.bindings if each.client is client]
        end = time.monotonic() + min(options.get("timeout") or PATIENCE_SECONDS, KEEPALIVE_SECONDS)
        while True:
            try:
                return client.session(tables, **options)
            except sw.StepwireError as refusal:
                may_pass = self._follows_a_dead_job and refusal.code == "config_mismatch"
                if not may_pass or time.monotonic() >= end:
                    raise
            time.sleep(_RETRY_SECONDS)

    def check_thread(self) -> None:
        if self.threads > 1 and self._stepping_thread not in (None, threading.get_ident()):
            raise RuntimeError(
                "threads that share a model would each send the gradients of all; give every "
                "thread its own copy.deepcopy((model, optimizer))"
            )
        self._stepping_thread = threading.get_ident()

    @property
    def is_open(self) -> bool:
        return bool(self._shared.sessions)

    def flush(self) -> None:
        if self.queued:
            for session in self._shared.sessions.values():
                session.flush()

    def close(self, is_needed: bool = True) -> None:
        """A close can be repeated after a timeout. It opens a session only if `is_needed`."""
        if self._is_expected and is_needed:
            self.session(self.bindings[0])
        with self._shared.changed:
            is_last = len(self._shared.finished | {self}) >= self.threads
            for session in self._shared.sessions.values():
                if is_last:
                    session.close()
                else:
                    session.finish_thread()
                self._is_done = self.world * self.threads == 1
            self._finish()

    def abort(self, cause: BaseException) -> None:
        with self._shared.changed:
            if self._is_expected and not self._shared.sessions:
                with contextlib.suppress(sw.StepwireError):
                    self._shared.sessions = self._open(timeout=_COURTESY_SECONDS)
            for session in self._shared.sessions.values():
                session.__exit__(type(cause), cause, cause.__traceback__)
            self._finish()

    def _finish(self) -> None:
        shared, self._is_expected, self._stepping_thread = self._shared, False, None
        if shared.sessions:
            shared.finished.add(self)
        if len(shared.finished) >= self.threads:
            shared.sessions, shared.finished = {}, set()
            shared.changed.notify_all()
