"""Real servers and real ranks for the tests, and their clean-up."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future

import pytest

import stepwire as sw

REMOTE = ["shm", "tcp"]
PATIENCE = 60  # Only a test that has gone wrong waits this long.

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["stepwire", "pytest"])


def fresh_url(scheme):
    return {"shm": f"shm://test-{secrets.token_hex(6)}", "tcp": "tcp://127.0.0.1:0"}[scheme]


@contextlib.contextmanager
def raises(code, match=None):
    with pytest.raises(sw.StepwireError, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def unavailable(why):
    """Skips, saying why, except in CI, where nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return future


class ServerProcess(subprocess.Popen):
    def __init__(self, url, *flags, env=None):
        command = [sys.executable, "-m", "stepwire", "serve", "--listen", url, *flags]
        super().__init__(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}))
        line = self.stdout.readline()
        assert line.startswith("listening on "), line
        self.url = line.split()[-1]

    @contextlib.contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def __exit__(self, *failure):
        self.kill()
        super().__exit__(*failure)


def _rank_main(pipe, urls, function, arguments):
    try:
        with sw.connect(urls, timeout=PATIENCE) as client:
            pipe.send((function(client, *arguments), None))
    except BaseException as failure:
        failure.add_note(traceback.format_exc())
        pipe.send((None, failure))


class RankProcess:
    """Runs function(client, *arguments). result() returns or raises as it did."""

    def __init__(self, urls, function, *arguments):
        self._pipe, theirs = processes.Pipe(duplex=False)
        self.process = processes.Process(
            target=_rank_main, args=(theirs, urls, function, arguments)
        )
        self.process.start()
        theirs.close()

    def result(self):
        assert self._pipe.poll(PATIENCE)
        value, failure = self._pipe.recv()
        if failure is not None:
            raise failure
        return value

    def close(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


class Site(contextlib.ExitStack):
    """One server, started on first use unless serve() has been called with other settings."""

    def __init__(self, scheme):
        super().__init__()
        self.scheme = scheme
        self._server = self._client = None

    def serve(self, *flags, url=None, env=None):
        self._server = ServerProcess(url or fresh_url(self.scheme), *flags, env=env)
        return self.enter_context(self._server)

    @property
    def server(self):
        return self._server or self.serve()

    @property
    def url(self):
        return "local://" if self.scheme == "local" else self.server.url

    @property
    def client(self):
        self._client = self._client or self.connect()
        return self._client

    def connect(self, timeout=PATIENCE, **options):
        return self.enter_context(sw.connect(self.url, timeout, **options))

    def spawn(self, function, *arguments):
        if self.scheme == "local":
            return in_thread(function, self.client, *arguments)
        return self.enter_context(contextlib.closing(RankProcess(self.url, function, *arguments)))
