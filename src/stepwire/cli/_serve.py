"""`stepwire serve`."""

import argparse
import contextlib
import dataclasses
import logging
import signal
import time

from stepwire import Limits, Server

_LIMITS = [field.name for field in dataclasses.fields(Limits)]


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in _LIMITS or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=INTEGER, with one of {', '.join(_LIMITS)}")
    return name, int(value)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Runs one shard. Clients need the token in STEPWIRE_TOKEN, if it is set."
    parser.add_argument(
        "--listen",
        action="append",
        required=True,
        metavar="URL",
        help="shm://NAME or tcp://HOST:PORT (port 0 picks a free one); may be repeated",
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for large steps (default: one a core, up to 4)"
    )
    parser.add_argument("--advertise", metavar="HOST", help="the host that clients should dial")
    parser.add_argument(
        "--insecure", action="store_true", help="let other machines connect without a token"
    )
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        type=_limit,
        metavar="NAME=INTEGER",
        help=f"change one of {', '.join(_LIMITS)}; may be repeated",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Server(
            options.listen,
            threads=options.threads,
            insecure=options.insecure,
            advertise=options.advertise,
            limits=Limits(**dict(options.limit)),
        ) as server,
    ):
        for url in server.urls:
            print(f"listening on {url}", flush=True)
        while True:
            time.sleep(1)
