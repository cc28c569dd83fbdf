"""`stepwire config`."""

import argparse
import os
import shlex
import sys
from pathlib import Path

import stepwire as sw


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Prints what a build needs to use libstepwire from this installation, as in: c++ "
        "-std=c++17 server.cpp $(stepwire config --cflags --libs). Flags may be combined."
    )
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags, with the run path")
    parser.add_argument(
        "--cmakedir", action="store_true", help="the folder of the CMake package, for stepwire_DIR"
    )
    parser.add_argument(
        "--pkgconfigdir", action="store_true", help="the folder of stepwire.pc, for PKG_CONFIG_PATH"
    )


def run(options: argparse.Namespace) -> None:
    include = Path(sw.get_include())
    lib = include.with_name("lib")
    flags = [f"-I{include}"] if options.cflags else []
    if options.libs:  # -Wl would split a path at its commas.
        flags += [f"-L{lib}", "-Xlinker", "-rpath", "-Xlinker", str(lib), "-lstepwire"]
    # The flags share a line, quoted for a shell. A folder has a line to itself, with no quotes.
    lines = [" ".join(map(_for_shell, flags))] if flags else []
    if options.cmakedir:
        lines.append(str(lib / "cmake/stepwire"))
    if options.pkgconfigdir:
        lines.append(str(lib / "pkgconfig"))
    if not lines:
        raise ValueError("say what to print: --cflags, --libs, --cmakedir or --pkgconfigdir")
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode("".join(f"{line}\n" for line in lines)))


def _for_shell(flag: str) -> str:
    """A shell's `$(...)` keeps quotes as they are, so letters beyond ASCII must not bring any."""
    in_ascii = flag.encode("ascii", "ignore").decode()
    return flag if shlex.quote(in_ascii) == in_ascii else shlex.quote(flag)
