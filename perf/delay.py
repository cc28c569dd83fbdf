"""A network's latency, on loopback."""

import asyncio
import contextlib
import multiprocessing
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit


def _relay(listener: socket.socket, url: str, seconds: float) -> None:
    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        while data := await source.read(1 << 20):
            asyncio.get_running_loop().call_later(seconds, sink.write, data)

    async def serve() -> None:
        near, target = listener.accept()[0], urlsplit(url)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=near)
        far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    asyncio.run(serve())


@contextlib.contextmanager
def delayed(url: str, seconds: float) -> Iterator[str]:
    """One connection to a TCP server, on which every byte takes this much longer each way."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # A process of its own, or the relay would wait for the client's GIL.
        relay = multiprocessing.get_context("spawn").Process(
            target=_relay, args=(listener, url, seconds)
        )
        relay.start()
        try:
            yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            relay.kill()
            relay.join()
