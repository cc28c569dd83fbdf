"""connect(): the one place where a client and a server meet, for local://."""

import contextlib
import os
from collections.abc import Iterable

from stepwire.client._client import Client
from stepwire.client.rpc._cluster import Cluster
from stepwire.server._server import LocalServer
from stepwire.transports._urls import is_local, list_urls, resolve_local
from stepwire.transports.hello._hello import find_token
from stepwire.wire import _checks


def connect(
    urls: str | Iterable[str] | None = None, timeout: float = 60.0, *, token: str | None = None
) -> Client:
    """Connects to one server for each shard, trying until `timeout` seconds have passed.

    `urls` defaults to `STEPWIRE_SERVERS`, and `token` to `STEPWIRE_TOKEN`. Each `local://` starts a
    server inside this process, which ends with the client. `timeout` also bounds later waits.
    """
    if urls is None and not (urls := os.environ.get("STEPWIRE_SERVERS", "").strip()):
        raise ValueError(
            "no server was named: pass a URL such as 'local://', or set STEPWIRE_SERVERS to a "
            "comma-separated list"
        )
    timeout, secret = _checks.seconds(timeout), find_token(token)
    with contextlib.ExitStack() as owned:
        dialled = [
            owned.enter_context(LocalServer(resolve_local(url), token=token)).urls[0]
            if is_local(url)
            else url
            for url in list_urls(urls)
        ]
        return Client(Cluster(dialled, secret, timeout), owned.pop_all())
