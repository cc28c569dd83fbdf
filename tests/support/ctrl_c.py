"""A Ctrl-C that does not wake the main thread, as when it comes just before a wait."""

import signal
import threading

import pytest

from tests.support.sites import PATIENCE, in_thread, until


def assert_ctrl_c_ends(endless, *arguments):
    main, has_begun, has_ended = threading.get_ident(), [], threading.Event()

    def press():
        until(lambda: has_begun)
        # An earlier signal would be seen on the way to the wait.
        if not has_ended.wait(0.05):
            signal.raise_signal(signal.SIGINT)
        if not (was_enough := has_ended.wait(PATIENCE)):
            signal.pthread_kill(main, signal.SIGINT)
        return was_enough

    def wait():
        try:
            has_begun.append(True)
            endless(*arguments)
        finally:
            has_ended.set()

    pressing = in_thread(press)
    with pytest.raises(KeyboardInterrupt):
        wait()
    assert pressing.result(), "the wait went on until a second Ctrl-C"
