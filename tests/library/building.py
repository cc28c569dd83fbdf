"""Builds programs against the installed libstepwire, as a user would."""

import functools
import shlex
import subprocess
import sys
from pathlib import Path

import stepwire as sw

ROOT = Path(__file__).parents[2]
LIBRARY = Path(sw.__file__).parent / "lib/libstepwire.so"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@functools.cache
def config(*flags):
    return subprocess.check_output([sys.executable, "-m", "stepwire", "config", *flags], text=True)


def build(source, folder, *flags):
    program = folder / source.stem
    compiler = ["cc", "-std=c99"] if source.suffix == ".c" else ["c++", "-std=c++17"]
    linked = shlex.split(config("--cflags", "--libs"))
    subprocess.run([*compiler, *WARNINGS, *flags, source, *linked, "-o", program], check=True)
    return program


def build_against_internals(source, folder):
    """A shared object that calls the library's private C++, as our extension modules do."""
    return build(source, folder, "-std=c++20", "-shared", "-fPIC", f"-I{ROOT}", f"-I{ROOT}/csrc")


def cmake(*arguments, under=()):
    tools = Path(sys.executable).parent
    if "-S" in arguments:
        arguments += ("-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}")
    return subprocess.check_output([*under, tools / "cmake", *arguments], text=True)
