"""Saves a model's dense state and tables together, and goes back to a pair that matches."""

import contextlib
import io
import pickle
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed, nn

import stepwire as sw
from stepwire._disk import _files
from stepwire.torch.training import _ranks
from stepwire.torch.training._optimizer import Optimizer

_Result = TypeVar("_Result")
_FOLDER = re.compile(r"(\d{6,})-step-\d+")
_NAME = re.compile(r"[^\W\d][\w.-]{0,99}")
_LATEST, _DRAFT = "latest", ".draft"
_MODEL, _TRAINING = "model.pt", "training.pt"


class _Writing:
    """The last save's work in the background. A client can hold this without holding the model."""

    future: Future[None] | None = None

    def wait(self) -> None:
        """Raises a failure only once."""
        if (future := self.future) is not None:
            future.exception()
            if self.future is future:
                self.future = None
                future.result()


class Checkpoints:
    """Keeps the last `keep` checkpoints of a job in `directory`, which only rank 0 need see.

    Every rank makes each call. A checkpoint is a folder, and the link `latest` leads to one.
    """

    def __init__(
        self, directory: _files.PathLike, model: nn.Module, optimizer: Any, keep: int = 3
    ) -> None:
        if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a whole number from 1 on, not {keep!r}")
        own = optimizer
        while not isinstance(own, Optimizer):
            if (own := getattr(own, "_optimizer", None)) is None:
                raise TypeError("give the optimizer that distribute() returned, or a wrapper of it")
        is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        self._directory, self._keep = _files.as_path(directory), keep
        self._model: nn.Module = model.module if is_wrapped else model  # type: ignore[assignment]
        self._optimizer, self._trainer, self._seats = optimizer, own._trainer, own._seats
        self._writing = _Writing()
        if self._seats.world > 1:
            _ranks.require_group("Checkpoints", self._seats.world)

    def save(self, extra: Any = None, *, name: str | None = None, wait: bool = True) -> None:
        """Saves the dense state, the tables and rank 0's `extra`, all or nothing.

        One with a `name`, such as "best", is kept until another takes that name. Without `wait`,
        the files are written while training goes on, and the next call, or else the client's close,
        raises if that has failed.
        """
        if name is not None and (not _NAME.fullmatch(name) or name == _LATEST):
            raise ValueError(
                f"a name is a letter and up to 99 of those, digits and _.-, not {name!r}"
            )
        self._trainer.flush()
        self._on_rank_0(lambda: self._save(extra, name, wait))

    def wait(self) -> None:
        """Returns once the last save is whole."""
        self._on_rank_0(self._writing.wait)

    def restore(self, name: str | None = None) -> Any:
        """Goes back to the latest checkpoint, or to one by its name or folder. Returns its `extra`.

        With nothing saved, it saves the untrained model and returns None.
        """
        with contextlib.suppress(sw.SessionFailed):  # A restore is the way out of a failure.
            self._trainer.close(is_needed=False)
        self._trainer.close(is_needed=False)
        self._seats.expect()
        if (files := self._on_rank_0(lambda: self._restore_tables(name))) is None:
            return None
        model, training = map(_loaded, files)
        self._optimizer.load_state_dict(training["optimizer"])
        self._model.load_state_dict(model)
        self._optimizer.zero_grad(set_to_none=True)
        self._on_rank_0(lambda: None)  # No rank steps while another still checks the clocks.
        return training["extra"]

    def _on_rank_0(self, work: Callable[[], _Result]) -> _Result:
        """Waits for every rank, and then gives each the result, or the error."""
        if self._seats.world == 1:
            return work()
        _ranks.summed(torch.zeros(1, device="cpu"))
        outcome: list[Any] = [None, None]
        if self._seats.rank == 0:
            try:
                outcome[0] = work()
            except Exception as failure:
                outcome[1] = failure
        failure_here = outcome[1]
        distributed.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise failure_here or outcome[1]
        result: _Result = outcome[0]
        return result

    def _clients(self, folder: Path) -> list[tuple[sw.Client, Path, list[str]]]:
        """Returns each client, with the place of its tables and their names."""
        tables = self._trainer.tables
        return [
            (
                client,
                folder / f"client-{n}" if n else folder,
                [t.name for t in tables if t.client is client],
            )
            for n, client in enumerate(dict.fromkeys(table.client for table in tables))
        ]

    def _folders(self) -> list[Path]:
        """Returns the checkpoints' folders, oldest first."""
        found = [each for each in self._directory.glob("*") if _FOLDER.fullmatch(each.name)]
        return sorted(found, key=_number)

    def _save(self, extra: Any, name: str | None, wait: bool = True) -> None:
        self._writing.wait()
        try:
            _loaded(_saved(extra))
        except (pickle.PickleError, AttributeError, TypeError) as cause:
            raise TypeError(
                "extra can have tensors, numbers, strings, and lists and dicts of them; turn the "
                "rest into those, as with tolist() or state_dict()"
            ) from cause
        training = {"optimizer": self._optimizer.state_dict(), "extra": extra}
        step = max(table["step"] for table in training["optimizer"]["tables"].values())
        with self._locked("the earlier checkpoints are whole") as lock:
            shutil.rmtree(draft := self._directory / _DRAFT, ignore_errors=True)
            _files.make_directory(draft)
            files = {_MODEL: _saved(self._model.state_dict()), _TRAINING: _saved(training)}
            saves = lock.enter_context(contextlib.ExitStack())
            for client, path, names in self._clients(draft):
                if wait:
                    client.save(path, tables=names)
                else:
                    saves.callback(client.save(path, tables=names, wait=False).wait)
            # The interpreter waits for the pool's thread before it exits.
            pool = ThreadPoolExecutor(1, "stepwire-checkpoints")
            self._writing.future = pool.submit(
                self._finish, lock.pop_all(), saves, files, step, name
            )
            pool.shutdown(wait=False)
        if wait:
            self._writing.wait()
        else:
            for client, _, _ in self._clients(draft):
                client.before_close(self._writing.wait)

    def _finish(
        self,
        lock: contextlib.ExitStack,
        saves: contextlib.ExitStack,
        files: dict[str, bytes],
        step: int,
        name: str | None,
    ) -> None:
        with lock:
            for file, data in files.items():
                _files.write_file((draft := self._directory / _DRAFT) / file, data)
            saves.close()
            _files.sync_directory(draft)
            number = 1 + max(map(_number, self._folders()), default=0)
            _files.rename(draft, folder := self._directory / f"{number:06}-step-{step}")
            _files.sync_directory(self._directory)
            for link in filter(None, (name, _LATEST)):
                self._link(link, folder)
            self._remove_old()

    def _restore_tables(self, name: str | None) -> list[bytes] | None:
        with contextlib.suppress(Exception):  # A failed save is logged, and spoils no other.
            self._writing.wait()
        folders, chosen = self._folders(), self._directory / (name or _LATEST)
        if name is None and not folders:
            self._save_untrained()
            return None
        folder = chosen.resolve() if name or chosen.exists() else folders[-1]
        if folder not in folders:
            links = [each.name for each in self._directory.glob("*") if each.is_symlink()]
            raise sw.StepwireError(
                "no_checkpoint",
                f"{str(self._directory)!r} has no checkpoint {name!r}; it has "
                f"{sorted(links) + [each.name for each in folders]}",
            )
        with self._locked("restore it again"):
            files = [(folder / each).read_bytes() for each in (_MODEL, _TRAINING)]
            self._check_fits(folder, files)
            # The link moves first, so that a job that dies from here on goes back to this folder.
            self._link(_LATEST, folder)
            for table in self._trainer.tables:
                # The ranks of a job that has died may still seem connected.
                table.abort(keep_counts=True)
            for client, path, _ in self._clients(folder):
                client.load(path)
        return files

    def _check_fits(self, folder: Path, files: list[bytes]) -> None:
        """Refuses a damaged checkpoint, or another model's, before any table is replaced."""
        try:
            model, training = map(_loaded, files)
        except Exception as cause:
            message = f"{str(folder)!r} is damaged ({cause}); restore an earlier one by its name"
            raise sw.StepwireError("bad_checkpoint", message) from cause
        saved = {*model, *training["optimizer"]["tables"]}
        ours = {*self._model.state_dict(), *(table.name for table in self._trainer.tables)}
        if saved != ours:
            raise ValueError(
                f"{str(folder)!r} is another model's, as only one of the two has "
                f"{min(saved ^ ours)!r}; give each model a directory of its own"
            )

    def _save_untrained(self) -> None:
        for table in self._trainer.tables:
            if table.step > self._trainer.first_step:
                raise sw.StepwireError(
                    "no_checkpoint",
                    f"{str(self._directory)!r} has no checkpoint, and table {table.name!r} has had "
                    f"{table.step} steps, which this model's dense weights have not. Check the "
                    "directory; to start afresh, client.drop() the tables before distribute()",
                )
        self._save(None, None)

    def _locked(self, outcome: str) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_files.explained(f"use {str(self._directory)!r}", outcome))
            _files.make_directory(self._directory)
            try:
                stack.enter_context(_files.locked(self._directory / ".lock"))
            except BlockingIOError as cause:
                raise OSError(cause.errno, "another job is using it") from None
            return stack.pop_all()

    def _link(self, name: str, folder: Path) -> None:
        (fresh := self._directory / ".link").unlink(missing_ok=True)
        fresh.symlink_to(folder.name)
        _files.rename(fresh, self._directory / name)
        _files.sync_directory(self._directory)

    def _remove_old(self) -> None:
        linked = {each.resolve() for each in self._directory.glob("*") if each.is_symlink()}
        for folder in self._folders()[: -self._keep]:
            if folder not in linked:
                # The folder loses its name first, so that no named folder is ever half there.
                _files.rename(folder, self._directory / _DRAFT)
                shutil.rmtree(self._directory / _DRAFT)


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _saved(state: Any) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def _loaded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)
