"""Starts and stops a server."""

import atexit
import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn, Self

from stepwire.server._core import Core
from stepwire.server._greeter import Greeter
from stepwire.server._handlers import Handler, check_handlers
from stepwire.server._limits import Limits
from stepwire.store._files import as_path
from stepwire.store._native import NativeStorage, active_kernels
from stepwire.store._plugins import plug_in
from stepwire.transports._forks import close_in_children
from stepwire.transports._handshake import find_token
from stepwire.transports._registry import find_endpoint
from stepwire.transports._urls import list_urls
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError
from stepwire.wire._messages import Welcome

# Memory, not arithmetic, bounds a step, and trainers often share the machine.
_THREADS_DEFAULT_MAX = 4


class _Running(contextlib.ExitStack):
    """What a server has to stop. A forked child stops none of it."""

    def abandon(self) -> None:
        self.pop_all()


class Server:
    """One shard of every table, served by background threads until `close()`.

    A listener that other machines can reach needs a `token` (by default `STEPWIRE_TOKEN`), unless
    `insecure` is true. `advertise` is the host to put in `urls`, if not the one listened on.
    `threads` share large steps and pulls: by default one for each core, up to 4.
    With a `data_dir` it logs every change there, and starts from what it finds; `fsync` makes that
    survive a power cut. See docs/recovery.md.
    `max_memory` caps the bytes of all tables together. `store` is your own storage in place of the
    native table, and `handlers` are functions for `client.call`; see docs/linking.md.
    `metrics` is a `HOST:PORT` for Prometheus and a readiness check; see docs/operating.md.
    """

    urls: list[str]
    """What a client would dial, with the real ports."""
    metrics_url: str | None = None
    """What Prometheus would scrape, with the real port."""

    def __init__(
        self,
        urls: str | Iterable[str],
        *,
        store: Any = None,
        handlers: Mapping[str, Handler] | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        fsync: bool = False,
        max_memory: int | None = None,
        threads: int | None = None,
        token: str | None = None,
        insecure: bool = False,
        advertise: str | None = None,
        limits: Limits | None = None,
        metrics: str | None = None,
    ) -> None:
        endpoints = [find_endpoint(url) for url in list_urls(urls)]
        secret = find_token(token)
        if advertise is not None:
            _checks.label("advertise", advertise)
        limits = Limits() if limits is None else limits
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a stepwire.Limits, not {limits!r}")
        if threads is None:
            threads = min(len(os.sched_getaffinity(0)), _THREADS_DEFAULT_MAX)
        threads = _checks.integer("threads", threads, 1, 256)
        if max_memory is not None:
            max_memory = _checks.integer("max_memory", max_memory, 1)
            if store is not None:
                raise ValueError("max_memory is for the native table; a store limits itself")
        directory = None if data_dir is None else as_path(data_dir)
        if directory is not None and store is not None:
            raise ValueError("data_dir is for the native table; a store keeps its own data safe")
        if fsync and directory is None:
            raise ValueError("fsync needs a data_dir (--data-dir) to keep the log in")
        native = NativeStorage(max_memory)
        storage = native if store is None else plug_in(store)
        functions = check_handlers({} if handlers is None else handlers)
        active_kernels()

        # Undone in reverse: first no new connections, then the loop, then the work it handed out.
        with _Running() as running:
            last = running.enter_context(contextlib.ExitStack())
            workers = running.enter_context(ThreadPoolExecutor(2, "stepwire-worker"))
            filer_count = limits.transfers + 1  # One more, so that a fold waits for none of them.
            filers = running.enter_context(ThreadPoolExecutor(filer_count, "stepwire-files"))
            listeners = []
            for endpoint in endpoints:
                listeners.append(
                    running.enter_context(contextlib.closing(endpoint.listen(advertise)))
                )
                if not (listeners[-1].private or secret or insecure):
                    raise ValueError(
                        f"other machines could reach {listeners[-1].url}, so it needs a token: set "
                        "STEPWIRE_TOKEN or pass token=, or say insecure=True (--insecure)"
                    )
            self.urls = [listener.url for listener in listeners]
            monitor = None
            if metrics is not None:
                from stepwire.server._monitor import Monitor  # Or every client would import it.

                monitor = Monitor(_checks.label("metrics", metrics), secret, insecure)
                self.metrics_url = running.enter_context(monitor).url
                _start(running, "metrics", monitor.run, monitor.shutdown)

            for _ in range(threads - 1 if store is None else 0):
                _start(running, "helper", native.help, native.stop)
            core = Core(
                storage,
                limits,
                workers=workers,
                filers=filers,
                handlers=functions,
                data_dir=directory,
                fsync=bool(fsync),
                max_memory=max_memory,
            )
            running.callback(core.handlers.close)
            if core.durability is not None:
                last.callback(core.durability.close)
                core.durability.open()
            stopped = self._stopped = Future[StepwireError | None]()
            _start(running, "loop", lambda: stopped.set_result(core.serve()), core.loop.stop)

            identity = core.durability.server if core.durability else secrets.token_hex(16)
            welcome = Welcome(identity, limits.chunk_bytes, limits.frame_bytes)
            greeter = Greeter(listeners, core.loop, secret, welcome, limits)
            _start(running, "greeter", greeter.run, greeter.stop)
            if monitor is not None:
                monitor.watch(core.loop, core.catalog, stopped)
            self._running = close_in_children(running.pop_all())
        atexit.register(self.close)

    def wait(self) -> None:
        """Returns once the server is closed. Raises if it stopped because its log failed."""
        # In slices, since a signal that goes to another thread does not end a wait.
        while not wait([self._stopped], 0.25).done:
            pass
        if (failure := self._stopped.result()) is not None:
            raise failure

    def close(self) -> None:
        """Ends every connection and frees every table."""
        atexit.unregister(self.close)
        self._running.pop_all().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Server cannot be pickled; pass server.urls, and connect() to them")

    def __repr__(self) -> str:
        return f"Server({self.urls!r})"


def _start(running: _Running, name: str, run: Callable[[], None], stop: Callable[[], None]) -> None:
    thread = threading.Thread(target=run, name=f"stepwire-{name}", daemon=True)
    thread.start()
    running.callback(thread.join)
    running.callback(stop)
