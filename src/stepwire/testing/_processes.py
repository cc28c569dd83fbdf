"""Servers and ranks in processes of their own."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import stepwire as sw
from stepwire.cli import main
from stepwire.testing._settings import LIGHT, PATIENCE
from stepwire.testing._waits import until

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["stepwire.testing._preload"] if LIGHT else [__name__])


def url_to_dial(listened: str, announced: str) -> str:
    """Returns the address that a listener announced, with the options that it was given too."""
    address, _, kept = announced.partition("?")
    options = dict.fromkeys(f"{kept}&{listened.partition('?')[2]}".split("&"))
    return f"{address}?{'&'.join(filter(None, options))}".removesuffix("?")


def _announced(url: str, line: str) -> str:
    assert line.startswith("listening on "), f"no server started on {url}: see its stderr"
    return url_to_dial(url, line.split()[-1])


@contextlib.contextmanager
def _frozen(pid: int) -> Iterator[None]:
    def has_stopped(thread: Path) -> bool:
        try:
            return (thread / "stat").read_text().rpartition(") ")[2].startswith("T")
        except (FileNotFoundError, ProcessLookupError):
            return True

    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: all(map(has_stopped, Path(f"/proc/{pid}/task").iterdir())))
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):  # A test may have killed it meanwhile.
            os.kill(pid, signal.SIGCONT)


class ServerProcess(subprocess.Popen[str]):
    """`stepwire serve`, as a user starts it."""

    def __init__(self, url: str, *flags: str, env: Mapping[str, str] | None = None) -> None:
        command = [sys.executable, "-m", "stepwire", "serve", "--listen", url, *flags]
        environment = {**os.environ, **(env or {})}
        super().__init__(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert self.stdout
        self.url = _announced(url, self.stdout.readline())

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        return _frozen(self.pid)

    def __exit__(self, *failure: Any) -> None:
        self.kill()
        super().__exit__(*failure)


def _server_main(output: Connection, arguments: list[str], environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(output.fileno(), sys.stdout.fileno())
    sys.argv[1:] = arguments
    main()


class ForkedServer:
    """The same command without a new interpreter, for machines where one takes seconds."""

    def __init__(self, url: str, *flags: str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = processes.Pipe(duplex=False)
        arguments, environment = ["serve", "--listen", url, *flags], {**os.environ, **(env or {})}
        process = processes.Process(target=_server_main, args=(theirs, arguments, environment))
        with ours, open(ours.fileno(), closefd=False) as output:
            with theirs:
                process.start()
            self.url = _announced(url, output.readline())
        assert process.pid
        self.pid, self.kill, self.wait = process.pid, process.kill, process.join

    def frozen(self) -> contextlib.AbstractContextManager[None]:
        return _frozen(self.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()


def _rank_main(
    pipe: Connection, urls: str | list[str], function: Callable[..., Any], arguments: Sequence[Any]
) -> None:
    try:
        with sw.connect(urls, timeout=PATIENCE) as client:
            pipe.send((function(client, *arguments), None))
    except BaseException as failure:
        failure.add_note(traceback.format_exc())
        pipe.send((None, failure))


class RankProcess:
    """Runs function(client, *arguments). result() returns or raises as it did."""

    def __init__(
        self, urls: str | list[str], function: Callable[..., Any], *arguments: object
    ) -> None:
        self._pipe, theirs = processes.Pipe(duplex=False)
        self.process = processes.Process(
            target=_rank_main, args=(theirs, urls, function, arguments)
        )
        self.process.start()
        theirs.close()

    def result(self) -> Any:
        assert self._pipe.poll(PATIENCE)
        value, failure = self._pipe.recv()
        if failure is not None:
            raise failure
        return value

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()
