"""How a command is told of running servers."""

import argparse
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import stepwire as sw
from stepwire._waits import result_of

_Answer = TypeVar("_Answer")


def add_urls(parser: argparse.ArgumentParser, meaning: str, timeout: int) -> None:
    parser.add_argument("urls", nargs="*", metavar="URL", help=meaning)
    parser.add_argument(
        "--timeout",
        type=float,
        default=timeout,
        metavar="SECONDS",
        help=f"for each wait (default: {timeout})",
    )


def add_shards(parser: argparse.ArgumentParser) -> None:
    add_urls(parser, "one for each shard, in order (default: STEPWIRE_SERVERS)", 30)


def add_shards_and_table(parser: argparse.ArgumentParser) -> None:
    add_shards(parser)
    parser.add_argument("table", metavar="TABLE", help="its name")


def connect_for_table(options: argparse.Namespace) -> sw.Client:
    if "://" in options.table and not listed(options.urls):
        raise ValueError("give the servers' URLs, and then the table's name")
    return sw.connect(required(options.urls), options.timeout)


def listed(given: Sequence[str]) -> list[str]:
    """The URLs given, or else those in the environment. There may be none."""
    text = ",".join(given) if given else os.environ.get("STEPWIRE_SERVERS", "")
    urls = [url.strip() for url in text.split(",") if url.strip()]
    if any(url.lower().startswith("local:") for url in urls):
        raise ValueError(
            "local:// would end with this command; give a running server's URL, as `stepwire "
            "serve` prints it"
        )
    return urls


def required(given: Sequence[str]) -> list[str]:
    if not (urls := listed(given)):
        raise ValueError(
            "no server was named: give a URL such as shm://NAME or tcp://HOST:PORT, or set "
            "STEPWIRE_SERVERS"
        )
    return urls


def ask_each(ask: Callable[[str], _Answer], urls: Sequence[str]) -> list[_Answer]:
    """Asks the servers side by side, so that dead ones share one timeout."""

    def fill(answer: Future[_Answer], url: str) -> None:
        try:
            answer.set_result(ask(url))
        except Exception as failure:
            answer.set_exception(failure)

    answers = [Future[_Answer]() for _ in urls]
    # Ctrl-C would wait for an executor's threads, and multiprocessing's pool needs /dev/shm.
    for answer, url in zip(answers, urls, strict=True):
        threading.Thread(target=fill, args=(answer, url), daemon=True).start()
    return [result_of(answer) for answer in answers]


def no_table(name: str) -> sw.StepwireError:
    message = f"there is no table {name!r}; `stepwire stats` lists those that there are"
    return sw.StepwireError("unknown_table", message)
