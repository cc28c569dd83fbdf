"""A parameter server whose storage is C++, called without the GIL.

It compiles store.cpp against the installed stepwire, and serves until Ctrl-C:

    python examples/cpp_store/serve.py shm://momentum
"""

import argparse
import contextlib
import importlib
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import stepwire as sw


def build_store() -> object:
    """A real project would build the module with the rest of its package."""
    includes = [f"-I{folder}" for folder in (sw.get_include(), sysconfig.get_path("include"))]
    flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", *includes]
    source = Path(__file__).with_name("store.cpp")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/momentum_store.so"], check=True)
        sys.path.insert(0, folder)
        return importlib.import_module("momentum_store").store


def main() -> None:
    parser = argparse.ArgumentParser(description="A parameter server with C++ storage.")
    parser.add_argument("url", nargs="+", help="shm://NAME or tcp://HOST:PORT")
    urls = parser.parse_args().url
    with contextlib.suppress(KeyboardInterrupt), sw.Server(urls, store=build_store()) as server:
        print("listening on", *server.urls, flush=True)
        server.wait()


if __name__ == "__main__":
    main()
