"""Starts and stops a server."""

import atexit
import contextlib
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn, Self

from stepwire._disk._files import as_path
from stepwire._waits import result_of, wait_for_any
from stepwire.checkpoint._checkpoint import Checkpoint, Paths
from stepwire.server._core import Core
from stepwire.server._sizing import default_threads, memory_limits
from stepwire.server.following._follower import Follower
from stepwire.server.net._limits import Limits
from stepwire.server.requests._handlers import Handler, check_handlers
from stepwire.store._native import NativeStorage, active_kernels
from stepwire.store._plugins import plug_in
from stepwire.transports._forks import StopStack, close_in_children
from stepwire.transports._registry import find_endpoint
from stepwire.transports._urls import list_urls
from stepwire.transports.hello._accepting import AcceptorThread, check_reach
from stepwire.transports.hello._hello import Acceptor, find_token
from stepwire.wire import _checks
from stepwire.wire._errors import StepwireError
from stepwire.wire._messages import Welcome


class Server:
    """One shard of every table, served by background threads until `close()`.

    A listener that other machines can reach needs a `token` (by default `STEPWIRE_TOKEN`). Without
    one, the others admit only this process's user. With no token, `insecure` admits everyone.
    `advertise` is the host to put in `urls`, if not the one listened on.
    `threads` share large steps and pulls: by default one for each core of its quota, up to 4.
    With a `data_dir` it logs every change there, and starts from what it finds. It answers once the
    disk has the change, unless `fsync` is false. Tables that may then have lost changes with their
    machine are trained only after a load, or with `accept_loss`. See docs/guides/recovery.md.
    `max_memory` caps the bytes of all tables together, by default to fit its container or machine.
    `store` is your own storage in place of the native table, and `handlers` are functions for
    `client.call`; see docs/guides/stores.md.
    `metrics` is a `HOST:PORT` for Prometheus and a readiness check; see docs/guides/operating.md.
    With `follow`, a shard's URL, it keeps a read-only copy of that one. With `checkpoint` it serves
    that, read-only. A client that gives `read_token` (by default `STEPWIRE_READ_TOKEN`) can change
    nothing. See docs/guides/serving.md.
    """

    urls: list[str]
    """What a client would dial, with the real ports."""
    metrics_url: str | None = None
    """What Prometheus would scrape, with the real port."""
    _unsaved_level = logging.WARNING

    def __init__(
        self,
        urls: str | Iterable[str],
        *,
        store: Any = None,
        handlers: Mapping[str, Handler] | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        fsync: bool | None = None,
        accept_loss: bool = False,
        max_memory: int | None = None,
        threads: int | None = None,
        token: str | None = None,
        insecure: bool = False,
        advertise: str | None = None,
        limits: Limits | None = None,
        metrics: str | None = None,
        follow: str | None = None,
        checkpoint: Paths | None = None,
        read_token: str | None = None,
    ) -> None:
        endpoints = [(url, find_endpoint(url)) for url in list_urls(urls)]
        secret = find_token(token)
        read_secret = _find_read_token(read_token, secret)
        _check_copy(follow, checkpoint, store, data_dir)
        saved = None if checkpoint is None else Checkpoint(checkpoint)
        if advertise is not None:
            _checks.label("advertise", advertise)
        limits = Limits() if limits is None else limits
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a stepwire.Limits, not {limits!r}")
        threads = _checks.integer(
            "threads", default_threads() if threads is None else threads, 1, 256
        )
        if max_memory is not None:
            max_memory = _checks.integer("max_memory", max_memory, 1)
            if store is not None:
                raise ValueError("max_memory is for the native table; a store limits itself")
        directory = None if data_dir is None else as_path(data_dir)
        if directory is not None and store is not None:
            raise ValueError("data_dir is for the native table; a store keeps its own data safe")
        if fsync and directory is None:
            raise ValueError("fsync needs a data_dir (--data-dir) to keep the log in")
        if accept_loss and directory is None:
            raise ValueError(
                "accept_loss needs the data_dir (--data-dir) that may have lost changes"
            )
        memory = memory_limits(max_memory, store is None)
        native = NativeStorage(memory.tables, memory.is_default)
        storage = native if store is None else plug_in(store)
        functions = check_handlers({} if handlers is None else handlers)
        active_kernels()

        # A stop goes in reverse: new connections, then the loop, then the work that it handed out.
        with StopStack() as running:
            last = running.enter_context(contextlib.ExitStack())
            # A compaction and the log's syncs have a thread each, and so wait for no transfer.
            pool = ThreadPoolExecutor(limits.transfers + 2, "stepwire-worker")
            workers = running.enter_context(pool)
            listeners = []
            for url, endpoint in endpoints:
                listeners.append(listener := endpoint.listen(advertise))
                running.callback(listener.close)
                check_reach(listener, url, secret, insecure)
            self.urls = [listener.url for listener in listeners]
            metrics_server = None
            if metrics is not None:
                # An import at the top would cost every client its time.
                from stepwire.server.metrics._http import MetricsServer

                metrics_server = MetricsServer(_checks.label("metrics", metrics), secret, insecure)
                self.metrics_url = running.enter_context(metrics_server).url
                _start(running, "metrics", metrics_server.run, metrics_server.shutdown)

            for _ in range(threads - 1 if store is None else 0):
                _start(running, "helper", native.help, native.stop)
            # The URL's options may name files, which clients need not see.
            leader = follow and follow.partition("?")[0]
            core = Core(
                storage,
                limits,
                workers=workers,
                handlers=functions,
                data_dir=directory,
                fsync=fsync is None or bool(fsync),
                accept_loss=bool(accept_loss),
                read_only=_why_read_only(leader, saved),
                leader=leader,
            )
            running.callback(core.handlers.close)
            if core.durability is not None:
                last.callback(core.durability.close)
                core.durability.open()
            if saved is not None:
                core.replica.load(saved)
            if (total := memory.total_after_recovery(storage.table_bytes)) is not None:
                storage.limit_total(total)
            stopped = self._stopped = Future[StepwireError | None]()
            serve = partial(core.serve, self._unsaved_level)
            _start(running, "loop", lambda: stopped.set_result(serve()), core.scheduler.stop)

            identity = core.durability.server if core.durability else secrets.token_hex(16)
            welcome = Welcome(identity, limits.chunk_bytes, limits.frame_bytes)
            acceptor = Acceptor.for_tables(
                listeners, secret, welcome, limits, read_secret, insecure
            )
            running.callback(acceptor.close)
            accepting = running.enter_context(contextlib.ExitStack())
            ready = self._ready = Future[None]()

            def take_clients() -> None:
                thread = AcceptorThread(acceptor, core.loop.admit, core.loop.count_connections)
                accepting.callback(thread.close)
                if metrics_server is not None:
                    metrics_server.watch(core.scheduler, core.stats, stopped)
                ready.set_result(None)

            if follow:
                follower = Follower(
                    follow, read_secret or secret, core.scheduler, core.replica, take_clients
                )
                _start(running, "follower", follower.run, follower.stop)
            else:
                take_clients()
            self._running = close_in_children(running.pop_all())
        atexit.register(self.close)

    def wait_ready(self, timeout: float | None = None) -> bool:
        """Waits until the server answers clients. False after `timeout` seconds, or once closed.

        Only a follower is not ready at once: it first needs a copy of its leader's tables.
        """
        seconds = math.inf if timeout is None else _checks.seconds(timeout)
        wait_for_any([self._ready, self._stopped], time.monotonic() + seconds)
        return self._ready.done() and not self._stopped.done()

    def wait(self) -> None:
        """Returns once the server is closed. Raises if it stopped on failing to log a change."""
        if (failure := result_of(self._stopped)) is not None:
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


class LocalServer(Server):
    """The server of `local://`. Its user expects the tables to end with the client."""

    _unsaved_level = logging.INFO


def _find_read_token(given: str | None, secret: bytes | None) -> bytes | None:
    if given is None and (given := os.environ.get("STEPWIRE_READ_TOKEN") or None) is None:
        return None
    found = find_token(given)
    if secret is None or found == secret:
        raise ValueError("a reading token needs another token beside it, for those who may write")
    return found


def _check_copy(follow: str | None, checkpoint: object, store: object, data_dir: object) -> None:
    options = {"follow": follow, "checkpoint": checkpoint, "store": store, "data_dir": data_dir}
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1 and given[0] in ("follow", "checkpoint"):
        raise ValueError(f"{given[0]} makes a read-only copy in memory, so leave {given[1]} out")
    if follow is not None:
        if len(list_urls(follow)) != 1 or not isinstance(follow, str):
            raise ValueError("follow is the URL of one shard; start a follower for each")
        find_endpoint(follow)


def _why_read_only(leader: str | None, saved: Checkpoint | None) -> str | None:
    if leader is not None:
        return (
            f"this server is a follower; train on its leader, {leader}, and score here with pull() "
            "or under torch.no_grad()"
        )
    return None if saved is None else "this server has a checkpoint for reading; train on another"


def _start(
    running: StopStack, name: str, run: Callable[[], None], stop: Callable[[], None]
) -> None:
    thread = threading.Thread(target=run, name=f"stepwire-{name}", daemon=True)
    thread.start()
    running.callback(thread.join)
    running.callback(stop)
