"""A server with its clients and ranks, and their clean-up."""

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import stepwire as sw
from stepwire.testing._processes import ForkedServer, RankProcess, ServerProcess
from stepwire.testing._settings import LIGHT, PATIENCE
from stepwire.testing._waits import in_thread

_URLS = {"shm": "shm://test", "tcp": "tcp://127.0.0.1:0"}


def fresh_url(like: str) -> str:
    """Returns a URL where nothing listens: its port is set to 0, or else it has a new name.

    `like` is a URL, or "shm" or "tcp".
    """
    address, mark, options = _URLS.get(like, like).partition("?")
    address, has_port = re.subn(r":\d+$", ":0", address)
    return address + ("" if has_port else f"-{secrets.token_hex(6)}") + mark + options


class Site(contextlib.ExitStack):
    """One server, started on first use unless serve() has been called with other settings."""

    def __init__(self, like: str) -> None:
        super().__init__()
        self.like, self.scheme = like, like.partition(":")[0]
        self._server: ServerProcess | ForkedServer | None = None
        self._client: sw.Client | None = None

    def serve(
        self, *flags: str, url: str | None = None, env: Mapping[str, str] | None = None
    ) -> ServerProcess | ForkedServer:
        if self.like not in _URLS:
            flags += ("--insecure",)  # Some transports cannot run on loopback.
        start = ForkedServer if LIGHT else ServerProcess
        self._server = server = start(url or fresh_url(self.like), *flags, env=env)
        self.push(server)
        return server

    @property
    def server(self) -> ServerProcess | ForkedServer:
        return self._server or self.serve()

    @property
    def url(self) -> str:
        return "local://" if self.scheme == "local" else self.server.url

    @property
    def client(self) -> sw.Client:
        self._client = self._client or self.connect()
        return self._client

    def connect(self, timeout: float = PATIENCE, **options: Any) -> sw.Client:
        return self.enter_context(sw.connect(self.url, timeout, **options))

    def spawn(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Runs function(client, *arguments) as a rank. What it returns has a result()."""
        if self.scheme == "local":
            return in_thread(function, self.client, *arguments)
        return self.enter_context(contextlib.closing(RankProcess(self.url, function, *arguments)))
