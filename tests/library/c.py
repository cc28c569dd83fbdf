"""<stepwire/stepwire.h> through ctypes. `c.NAME(...)` calls stepwire_NAME, and raises a failure."""

import ctypes
import re
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

import stepwire as sw
from tests.library.building import LIBRARY

library = ctypes.CDLL(LIBRARY)
HEADER = re.sub(
    r"/\*.*?\*/", "", Path(sw.get_include(), "stepwire/stepwire.h").read_text(), flags=re.S
)
CONSTANTS = {name: int(value) for name, value in re.findall(r"STEPWIRE_(\w+) = (\d+)", HEADER)}
_TYPES = {
    "double": c_double,
    "float": c_float,
    "int": c_int,
    "stepwire_status": c_int,
    "size_t": c_size_t,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    "const char*": c_char_p,
    "void": None,
}


def _struct(name):
    fields = []
    for kind, names in re.findall(
        r"(\w[\w *]*?) (\w+(?:, \w+)*);",
        re.search(rf"struct stepwire_{name} {{(.*?)}}", HEADER, re.S)[1],
    ):
        fields += [(each, _TYPES.get(kind, c_void_p)) for each in names.split(", ")]
    _TYPES[f"stepwire_{name}"] = made = type(name, (ctypes.Structure,), {"_fields_": fields})
    return made


Header, Step = _struct("header"), _struct("step")
_OPTIONS = {each: _struct(f"{each}_options") for each in ("listen", "dial", "coordinator", "table")}
Apply = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Step), c_void_p)

# For each function, the type and name of each parameter.
FUNCTIONS = {}
for result, name, listed in re.findall(
    r"^(\w[\w *]*) stepwire_(\w+)\((.*?)\);", HEADER, re.M | re.S
):
    if not result.startswith("typedef"):
        FUNCTIONS[name] = re.findall(
            r"(\w[\w *]*?) (\w+)(?:,|$)", listed.replace(" digest[33]", "* digest")
        )
        function = getattr(library, f"stepwire_{name}")
        function.restype = _TYPES[result]
        function.argtypes = [_TYPES.get(kind, c_void_p) for kind, _ in FUNCTIONS[name]]


def __getattr__(name):
    if name not in FUNCTIONS:
        raise AttributeError(name)
    function = getattr(library, f"stepwire_{name}")

    def call(*arguments):
        arguments = [each.ctypes if isinstance(each, np.ndarray) else each for each in arguments]
        if len(arguments) == len(FUNCTIONS[name]):
            return function(*arguments)
        error = ctypes.create_string_buffer(1024)
        if status := function(*arguments, error):
            raise sw.StepwireError(
                library.stepwire_status_name(status).decode(), error.value.decode(errors="replace")
            )
        return None

    return call


def result(function, *arguments, kind=c_void_p):
    """Calls a function whose last parameter before the error takes its result."""
    out = kind()
    function(*arguments, byref(out))
    return out if kind is c_void_p else out.value


def options(kind, **fields):
    return _OPTIONS[kind](ctypes.sizeof(_OPTIONS[kind]), **fields)


def send(connection, *buffers, seconds=30):
    places = [(ctypes.cast(c_char_p(each), c_void_p).value, len(each)) for each in buffers]
    __getattr__("send")(connection, np.array(places, np.uintp), len(buffers), seconds)


def receive(connection, seconds=30):
    message, size = c_void_p(), c_size_t()
    __getattr__("receive")(connection, seconds, byref(message), byref(size))
    assert message.value % 64 == 0
    return ctypes.string_at(message, size.value)


def exchange(coordinator, table, payload, apply=lambda *_: None):
    """`apply(table, keys, grads, header)` fails the step by returning the cause."""

    def on_step(_, step, error):
        header = step[0].header
        keys = np.frombuffer(ctypes.string_at(step[0].keys, 8 * header.rows), np.uint64)
        grads = np.frombuffer(
            ctypes.string_at(step[0].grads, 4 * header.rows * header.dim), np.float32
        )
        if cause := apply(step[0].table, keys, grads, header):
            ctypes.memmove(error, cause + b"\0", len(cause) + 1)
        return bool(cause)

    arguments = coordinator, table, payload, len(payload), Apply(on_step), None
    return result(__getattr__("exchange"), *arguments, kind=ctypes.c_int64)


def digest(table):
    __getattr__("table_digest")(table, digits := ctypes.create_string_buffer(33))
    return digits.value.decode()
