"""Runs a test's body in a process of its own, where some C stands in for part of the system."""

import ctypes
import functools
import inspect
import io
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAULTY_NETWORK = Path(__file__).with_name("faulty_network.c")


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _built(source):
    path = Path(_folder().name, f"{source.stem}.so")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path, "-ldl"], check=True)
    return path


def preloading(source, **variables):
    """The test's arguments must survive repr(). Braces in a variable's value take them."""

    def wrap(body):
        @functools.wraps(body)
        def test(**arguments):
            call = f"import {body.__module__} as m; m.{body.__name__}.__wrapped__(**{arguments!r})"
            settings = {name: value.format(**arguments) for name, value in variables.items()}
            # A sanitizer's runtime, if there is one, has to stay in front.
            settings["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {_built(source)}".strip()
            subprocess.run(
                [sys.executable, "-c", call], env=os.environ | settings, cwd=ROOT, check=True
            )

        test.__signature__ = inspect.signature(body)
        return test

    return wrap


def preloaded():
    """In a test's body, the library that was built from its source."""
    return ctypes.CDLL(os.environ["LD_PRELOAD"].split()[-1])


def variable(name):
    return ctypes.c_int.in_dll(preloaded(), name)


def captured_log():
    text = io.StringIO()
    logging.getLogger("stepwire").addHandler(logging.StreamHandler(text))
    return text
