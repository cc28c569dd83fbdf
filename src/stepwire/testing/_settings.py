"""What the environment asks of the suite: which transports, and how heavy a load."""

import os

from stepwire.transports._urls import list_urls

URLS_DEFAULT = ["local://", "shm://test", "tcp://127.0.0.1:0"]
LIGHT = os.environ.get("STEPWIRE_TEST_LIGHT", "") not in ("", "0")
# Only a test that has gone wrong waits this long.
PATIENCE = 300 if LIGHT else 60
# A timeout that is meant to run out, and that an ordinary request on a busy machine still meets.
BRIEF = 3 if LIGHT else 1


def urls_under_test() -> list[str]:
    return list_urls(os.environ.get("STEPWIRE_TEST_URLS") or URLS_DEFAULT)


def sized(full: int, light: int) -> int:
    return light if LIGHT else full
