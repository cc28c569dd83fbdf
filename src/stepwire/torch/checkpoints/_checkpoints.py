"""Saves a model's dense state and tables together, and goes back to a pair that matches."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

import stepwire as sw
from stepwire._disk import _files
from stepwire._runs._restoring import restore_tables
from stepwire._waits import wait_for_any
from stepwire.torch.checkpoints._directory import Directory, check_name, share_of
from stepwire.torch.checkpoints._fitting import Fitted, Fitting
from stepwire.torch.checkpoints._job import Job, random_state, set_random_state
from stepwire.torch.modules._weight import Weight
from stepwire.torch.training import _ranks
from stepwire.torch.training._seats import KEEPALIVE_SECONDS, follows_a_dead_job

log = logging.getLogger("stepwire")

_Result = TypeVar("_Result")
_HANG_UP_SECONDS = 2.0  # A server hears of a killed process's end within this time.
_DIFFERENCES_SHOWN = 5


class _Writing:
    """The last save's work in the background. A client can hold this without holding the model."""

    future: Future[None] | None = None

    def wait(self) -> None:
        """Raises a failure only once."""
        if (future := self.future) is not None:
            wait_for_any([future])
            if self.future is future:
                self.future = None
                future.result()


class Checkpoints:
    """Keeps the last `keep` checkpoints of a job in `directory`, which only rank 0 need see.

    Every rank makes each call. A checkpoint is a folder, and the link `latest` leads to one.
    `optimizer` may be a list. With `deltas`, a folder may have only the rows that have changed, and
    then needs earlier ones, which are kept too.
    """

    def __init__(
        self,
        directory: _files.PathLike,
        model: nn.Module,
        optimizer: Any,
        keep: int = 3,
        *,
        deltas: bool = True,
    ) -> None:
        if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a whole number from 1 on, not {keep!r}")
        self._job, self._directory = Job(model, optimizer), Directory(directory)
        self._keep, self._deltas, self._writing = keep, deltas, _Writing()
        self._has_restored = False
        if self._job.world > 1:
            _ranks.require_group("Checkpoints", self._job.world)

    def save(self, extra: Any = None, *, name: str | None = None, wait: bool = True) -> None:
        """Saves the dense state, the tables, each rank's random state and rank 0's `extra`.

        One with a `name`, such as "best", is kept until another takes that name. Without `wait`,
        the files are written while training goes on, and the next call, or else the client's close,
        raises if that has failed.
        """
        check_name(name)
        for trainer in self._job.trainers:
            trainer.flush()
        states = self._random_states()
        self._on_rank_0(lambda: self._save(extra, states, name, wait, self._keep))

    def wait(self) -> None:
        """Returns once the last save is whole."""
        self._on_rank_0(self._writing.wait)

    def restore(self, name: str | None = None, *, strict: bool = True) -> Any:
        """Goes back to the latest checkpoint, or to one by its name or folder. Returns its `extra`.

        With nothing saved, it saves the untrained model and returns None. Without `strict`, the
        model may have gained, lost or changed parts: what still fits is kept, and the rest logged.
        """
        job = self._job
        for trainer in job.trainers:
            trainer.leave()
        states = self._random_states()
        if (fitted := self._on_rank_0(lambda: self._restore_tables(name, strict, states))) is None:
            return None
        self._load(fitted)
        # No rank steps while another still loads.
        states, is_whole = self._random_states(), len(fitted.tables) == len(job.parts)
        if not is_whole:
            self._on_rank_0(lambda: self._save_new_tables(fitted.extra, states))
        return fitted.extra

    def _random_states(self) -> list[Any]:
        """Waits for every rank."""
        own = random_state(device := _ranks.device_of(self._job.model))
        return [own] if self._job.world == 1 else _ranks.from_all(own, device)

    def _on_rank_0(self, work: Callable[[], _Result]) -> _Result:
        if self._job.world == 1:
            return work()
        return _ranks.from_rank_0(work, _ranks.device_of(self._job.model))

    def _save(
        self, extra: Any, random_states: list[Any], name: str | None, wait: bool, keep: int | None
    ) -> None:
        self._writing.wait()
        self._directory.check_is_no_checkpoint()
        names: dict[sw.Client, list[str]] = {}
        for part in (parts := self._job.parts):
            if part.binding.has_run:
                part.binding.check_is_ours("save")
            names.setdefault(part.binding.client, []).append(part.name)
        files = self._job.files(extra, random_states)
        if (go_back := parts[0].binding.before_training) is not None:
            go_back()
        elif not self._has_restored:
            self._directory.check_is_of([each.name for each in parts])
        step = max(part.binding.table.step for part in parts)
        with self._directory.locked("the earlier checkpoints are whole") as lock:
            draft, saves = self._directory.begin(), lock.enter_context(contextlib.ExitStack())
            for number, (client, tables) in enumerate(names.items()):
                base = self._directory.base_for(number) if self._deltas else None
                share = share_of(draft, number)
                if wait:
                    client.save(share, base, tables=tables)
                else:
                    saves.callback(client.save(share, base, tables=tables, wait=False).wait)

            def finish(held: contextlib.ExitStack) -> None:
                with held:
                    for file, data in files.items():
                        _files.write_file(draft / file, data)
                    saves.close()
                    directory.publish(step, name)
                    if keep is not None:
                        directory.remove_old(keep)

            # The interpreter waits for the pool's thread before it exits.
            directory, pool = self._directory, ThreadPoolExecutor(1, "stepwire-checkpoints")
            self._writing.future = pool.submit(finish, lock.pop_all())
            pool.shutdown(wait=False)
        if wait:
            self._writing.wait()
        else:
            for client in names:
                client.before_close(self._writing.wait)

    def _restore_tables(self, name: str | None, strict: bool, states: list[Any]) -> Fitted | None:
        with contextlib.suppress(Exception):  # A failed save is logged, and spoils no other.
            self._writing.wait()
        directory = self._directory
        directory.check_is_no_checkpoint()
        # A reader takes no lock, so that it cannot fail the saves of a job that is running.
        while (folder := directory.find(name)) is not None:
            try:
                return self._restore_from(Fitting(self._job, folder, name is None), folder, strict)
            except sw.StepwireError:
                if folder.exists():  # Otherwise that job has removed it, and has saved a newer one.
                    raise
        self._save_untrained(states)
        return None

    def _restore_from(self, fitting: Fitting, folder: Path, strict: bool) -> Fitted:
        bindings = [each.binding for each in self._job.parts]
        _judge(fitting, str(folder), strict)
        directory, self._has_restored = self._directory, True

        def go_back() -> None:
            """A job that dies from here on goes back to this folder."""
            directory.go_back(folder)
            bindings[0].before_training = None

        def commit(has_trained_here: bool) -> None:
            """On other servers this may be an evaluator, which must leave `latest` alone."""
            bindings[0].before_training = go_back
            if has_trained_here:
                go_back()

        patience = KEEPALIVE_SECONDS if follows_a_dead_job() else _HANG_UP_SECONDS
        restore_tables(bindings, fitting.tables, patience, commit, not fitting.is_from_0_2_0)
        for difference in fitting.differences:
            log.warning("restored %r, though %s", folder.name, difference)
        return fitting.fitted

    def _load(self, fitted: Fitted) -> None:
        job, on_server = self._job, set[int]()
        for part in job.parts:
            if part.name in fitted.tables or not part.binding.is_open:
                part.binding.reopen()
                part.binding.adopt()
            if isinstance(part, Weight):
                part.note_restore()
            else:
                part.read(part.binding.client)
                on_server.update(map(id, part.parameters))
        # The servers have the true values of their parameters, and the file only copies.
        for key, parameter in job.model.named_parameters(remove_duplicate=False):
            if id(parameter) in on_server:
                fitted.model.pop(key, None)
        job.model.load_state_dict(fitted.model, strict=False)
        for member, state in zip(job.members, fitted.optimizers, strict=True):
            for table in member.own._trainer.tables if member.own else ():
                state["tables"][table.name]["step"] = table.step
            member.load(state)
        if job.rank < len(fitted.random):
            set_random_state(fitted.random[job.rank], _ranks.device_of(job.model))

    def _save_new_tables(self, extra: Any, states: list[Any]) -> None:
        """Otherwise a death would leave trained tables that no checkpoint can take back."""
        self._save(extra, states, None, True, None)

    def _save_untrained(self, states: list[Any]) -> None:
        for part in self._job.parts:
            standing = (binding := part.binding).standing()
            if binding.has_trained or (binding.has_run and not binding.is_ours(standing)):
                raise sw.StepwireError(
                    "no_checkpoint",
                    f"{str(self._directory.path)!r} has no checkpoint, and table {part.name!r} has "
                    f"had {standing.step} steps, which this model's dense weights have not. Check "
                    "the directory; to start afresh, client.drop() the tables before distribute()",
                )
        self._save(None, states, None, True, self._keep)


def _judge(fitting: Fitting, folder: str, strict: bool) -> None:
    if not (differences := fitting.differences):
        return
    shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
    if more := len(differences[_DIFFERENCES_SHOWN:]):
        shown += f"; and {more} more"
    if not (fitting.tables or fitting.fitted.model):
        raise ValueError(
            f"{folder!r} is another model's, and nothing in it fits ({shown}); give each model a "
            "directory of its own"
        )
    if strict:
        raise ValueError(
            f"{folder!r} is another model's, so nothing was restored ({shown}); if the model has "
            "changed, call restore(strict=False), which keeps all that still fits"
        )
