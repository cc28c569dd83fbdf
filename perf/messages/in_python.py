"""Messages between two Python processes over shared memory, as in_c.cpp sends them.

Arguments: copying|in_place|iceoryx2 BYTES COUNT. A sender has its message in a buffer of its own,
and a receiver reads its last byte. That takes one copy in place or with iceoryx2, and else two.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from perf import harness
from stepwire.transports import Connection, dial, listen

# One sends a message. The other waits for one, and gives a buffer with its bytes.
Ends = tuple[Callable[[bytes], object], Callable[[], Any]]


def connect(url: str, leads: bool) -> Connection:
    if not leads:
        return dial(url)
    with listen(url) as listener:
        return listener.accept()


def by_copying(name: str, leads: bool, _: int) -> Ends:
    peer = connect(f"shm://{name}", leads)
    return peer.send, peer.receive


def in_place(name: str, leads: bool, size: int) -> Ends:
    """As iceoryx2 is, it is told how large its messages are."""
    peer = connect(f"shm://{name}?ring_bytes={max(4 * size, 1 << 20)}", leads)

    def send(message: bytes) -> None:
        with peer.send_in_place(len(message)) as room:
            room[:] = message

    return send, peer.receive_in_place


def over_iceoryx2(name: str, leads: bool, size: int) -> Ends:
    """It polls without a pause, which is its fastest way, and its publishers wait for room."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
    outgoing, incoming = (
        node.service_builder(iox.ServiceName.new(f"{name}/{way}"))
        .publish_subscribe(iox.Slice[ctypes.c_uint8])
        .enable_safe_overflow(False)
        .max_subscribers(1)
        .subscriber_max_buffer_size(max(2, min(256, (4 << 20) // size)))
        .open_or_create()
        for way in (leads, not leads)
    )
    publisher = outgoing.publisher_builder().initial_max_slice_len(size).create()
    subscriber = incoming.subscriber_builder().create()

    def send(message: bytes) -> None:
        while True:
            sample = publisher.loan_slice_uninit(len(message))
            ctypes.memmove(sample.payload_ptr, message, len(message))
            if sample.assume_init().send():  # Until the peer subscribes, nobody gets it.
                return

    def receive() -> Any:
        while (sample := subscriber.receive()) is None:
            pass
        return sample.payload()

    send.node = node  # type: ignore[attr-defined]
    return send, receive


def seconds_each(count: int, work: Callable[[int], None]) -> float:
    work(count // 10 + 1)
    start = time.perf_counter()
    work(count)
    return (time.perf_counter() - start) / count


def run(contender: str, name: str, leads: bool, size: int, count: int) -> None:
    send, receive = CONTENDERS[contender](name, leads, size)
    message, last = b"m" * size, size - 1

    def round_trips(count: int) -> None:
        for _ in range(count):
            assert leads or receive()[last] == 109
            send(message)
            assert not leads or receive()[last] == 109

    def stream(count: int) -> None:
        for _ in range(count):
            if leads:
                send(message)
            else:
                assert receive()[last] == 109
        receive() if leads else send(b"m")

    times = seconds_each(count, round_trips), seconds_each(count, stream)
    if leads:
        print(*times)
    else:
        time.sleep(0.1)  # iceoryx2 drops what a publisher has sent when that publisher goes.


CONTENDERS = {"copying": by_copying, "in_place": in_place, "iceoryx2": over_iceoryx2}

if __name__ == "__main__":
    contender, *sizes = sys.argv[1:]
    name = f"bench-{os.getpid()}"
    harness.launch(*[(run, contender, name, leads, *map(int, sizes)) for leads in (True, False)])
