"""A parameter server on grpcio's streams, with raw bytes. Argument: WORKLOAD."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from perf import harness
from stepwire.cli._workloads import WORKLOADS, Rows

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 1 << 25),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


def serve(name: str, address: str) -> None:
    import torch  # The trainers do without it.

    from perf.contenders.dense import DenseTable

    workload = WORKLOADS[name]
    table, done = DenseTable(workload), threading.Event()
    submitted: list[bytes] = []

    def apply() -> None:
        for message in submitted:
            ids = np.frombuffer(message, np.int64, workload.rows)
            grads = np.frombuffer(message, np.float32, offset=ids.nbytes).reshape(-1, workload.dim)
            table.apply(torch.from_numpy(ids), torch.from_numpy(grads))
        submitted.clear()

    barrier = threading.Barrier(workload.world, apply, timeout=60)

    def pull(message: bytes) -> bytes:
        return table.pull(np.frombuffer(message, np.int64)).tobytes()  # grpcio takes only bytes.

    def commit(message: bytes) -> bytes:
        submitted.append(message)
        barrier.wait()
        return b""

    def finish(*_: object) -> bytes:
        done.set()
        WORKLOADS[name].check(table.rows)
        return b""

    def streamed(method: Callable[[bytes], bytes]) -> object:
        return grpc.stream_stream_rpc_method_handler(lambda messages, _: map(method, messages))

    handlers = {
        "pull": streamed(pull),
        "commit": streamed(commit),
        "finish": grpc.unary_unary_rpc_method_handler(finish),
    }
    generic = grpc.method_handlers_generic_handler("ps", handlers)
    server = grpc.server(ThreadPoolExecutor(2 * workload.world + 1), [generic], options=OPTIONS)
    server.add_insecure_port(address)
    server.start()
    done.wait(200)
    server.stop(60).wait()


def train(name: str, rank: int, address: str) -> None:
    workload = WORKLOADS[name]
    ids, grads = workload.batches(rank), workload.grads(rank)
    channel = grpc.insecure_channel(address, OPTIONS)
    grpc.channel_ready_future(channel).result(60)
    outboxes: list[queue.SimpleQueue[bytes | None]] = []

    def method(label: str) -> Callable[[bytes], bytes]:
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        outboxes.append(outbox)
        replies: Iterator[bytes] = channel.stream_stream(f"/ps/{label}")(iter(outbox.get, None))

        def ask(message: bytes) -> bytes:
            outbox.put(message)
            return next(replies)

        return ask

    pull, commit = method("pull"), method("commit")

    def rows_of(batch: int) -> Rows:
        return np.frombuffer(pull(ids[batch].tobytes()), np.float32).reshape(-1, workload.dim)

    def step(batch: int) -> None:
        rows_of(batch)
        if name != "fetch":
            commit(b"".join((ids[batch].data, grads.data)))

    times = WORKLOADS[name].timed(step)
    if rank == 0:
        WORKLOADS[name].check(rows_of(0), ids[0])
    for outbox in outboxes:
        outbox.put(None)
    if rank == 0:
        channel.unary_unary("/ps/finish")(b"", timeout=60)
        harness.report(times)
    channel.close()


def main(name: str) -> None:
    address = f"127.0.0.1:{harness.free_port()}"
    trainers = [(train, name, rank, address) for rank in range(WORKLOADS[name].world)]
    harness.launch((serve, name, address), *trainers)


if __name__ == "__main__":
    main(*sys.argv[1:])
