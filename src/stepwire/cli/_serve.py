"""`stepwire serve`."""

import argparse
import contextlib
import dataclasses
import logging
import re
import resource
import signal
from fractions import Fraction

from stepwire import Limits, Server
from stepwire.cli._terminal import plain

log = logging.getLogger("stepwire")

# A follower that is ready sooner than this need not say what it is waiting for.
_QUIET_SECONDS = 1.0
_LIMITS = [field.name for field in dataclasses.fields(Limits)]


class _PlainFormatter(logging.Formatter):
    """Only a record's first line starts in the first column, whatever a peer has put in it."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(plain, super().format(record).split("\n")))


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in _LIMITS or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=INTEGER, with one of {', '.join(_LIMITS)}")
    return name, int(value)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError("expected a size such as 8GiB, 500MB or 1000000")
    number, prefix, binary = match.groups("")
    unit: int = (1024 if binary else 1000) ** " KMGT".index(prefix.upper() or " ")
    return int(Fraction(number) * unit)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs one shard. Clients need the token in STEPWIRE_TOKEN, if it is set. The one in "
        "STEPWIRE_READ_TOKEN lets them only read."
    )
    parser.add_argument(
        "--listen",
        action="append",
        required=True,
        metavar="URL",
        help="such as shm://NAME or tcp://HOST:PORT (port 0 picks a free one); may be repeated",
    )
    parser.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="for large steps (default: one for each core of the CPU quota, up to 4)",
    )
    parser.add_argument(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="for all tables together, such as 8GiB (default: most of the container or machine)",
    )
    parser.add_argument(
        "--data-dir", metavar="DIR", help="log every change there, and recover from it at the start"
    )
    parser.add_argument(
        "--fsync",
        action=argparse.BooleanOptionalAction,
        help="answer only once the disk has the change (the default), or sync every second",
    )
    parser.add_argument(
        "--accept-loss",
        action="store_true",
        help="train on tables that may have lost changes, after a power cut with --no-fsync",
    )
    parser.add_argument("--follow", metavar="URL", help="keep a read-only copy of that shard")
    parser.add_argument(
        "--checkpoint",
        action="append",
        metavar="DIR",
        help="serve that saved model, read-only; repeated for each server's share",
    )
    parser.add_argument("--advertise", metavar="HOST", help="the host that clients should dial")
    parser.add_argument(
        "--insecure", action="store_true", help="with no token, admit every user and machine"
    )
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        type=_limit,
        metavar="NAME=INTEGER",
        help=f"change one of {', '.join(_LIMITS)}; may be repeated",
    )
    parser.add_argument(
        "--metrics",
        metavar="HOST:PORT",
        help="serve /metrics for Prometheus, and /ready; beyond loopback it needs "
        "STEPWIRE_METRICS_TOKEN or --insecure",
    )
    parser.add_argument(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        type=str.lower,
        metavar="LEVEL",
        default="warning",
        help="of what goes to standard error: %(choices)s (default: warning)",
    )


def run(options: argparse.Namespace) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(options.log_level.upper())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Each client takes a descriptor. The usual soft limit of 1,024 is for programs that select().
    _, descriptors_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # The hard limit can be above what the kernel now allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors_max, descriptors_max))
    with (
        contextlib.suppress(KeyboardInterrupt),
        Server(
            options.listen,
            data_dir=options.data_dir,
            fsync=options.fsync,
            accept_loss=options.accept_loss,
            max_memory=options.max_memory,
            threads=options.threads,
            insecure=options.insecure,
            advertise=options.advertise,
            limits=Limits(**dict(options.limit)),
            metrics=options.metrics,
            follow=options.follow,
            checkpoint=options.checkpoint,
        ) as server,
    ):
        if options.follow and not server.wait_ready(_QUIET_SECONDS):
            leader = options.follow.partition("?")[0]
            log.warning("waiting for a whole copy of the tables of %s before answering", leader)
            server.wait_ready()
        for url in server.urls:
            print(f"listening on {url}", flush=True)
        if server.metrics_url:
            print(f"metrics at {server.metrics_url}", flush=True)
        server.wait()
