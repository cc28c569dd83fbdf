"""Tells a signal's exception from a plug-in's own: a handler runs inside whatever Python runs."""

import functools
import signal
import threading
import traceback


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None)


def is_interruption(failure: BaseException) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    if not isinstance(failure, Exception):
        return True
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(failure.__traceback__))
