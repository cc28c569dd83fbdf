"""Installs stepwire in each way that users do, and runs the README's example on it.

Every environment is new, lies outside the checkout, and has neither torch nor libibverbs.
The packages that were built are left in dist/.
"""

import argparse
import contextlib
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WAYS = ("wheel", "sdist", "git")
COMMAND_SECONDS = 3600  # A build on a crowded machine.
EXAMPLE_SECONDS = 120

# The checkout's own environment and its tools must not help.
ENVIRON = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "STEPWIRE"))
} | {"PATH": os.pathsep.join(p for p in os.get_exec_path() if not Path(p).is_relative_to(ROOT))}

INSPECTION = """
import ctypes, importlib.metadata, importlib.util, pathlib, platform, sys
import numpy, stepwire

package = pathlib.Path(stepwire.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert importlib.util.find_spec("torch") is None
try:
    ctypes.CDLL("libibverbs.so.1")
except OSError:
    pass
else:
    sys.exit("libibverbs can be loaded: run this under ci/without-libibverbs")

modules = list(package.rglob("_*.so"))
assert modules
for module in modules:
    assert b"libibverbs.so" not in module.read_bytes(), module
    name = module.name.partition(".")[0]
    assert name == "_cython_shared" or module.with_name(f"{name}.pyi").is_file(), module
assert (package / "py.typed").is_file()
for header in ("store.h", "stepwire.h", "stepwire.hpp"):
    assert pathlib.Path(stepwire.get_include(), "stepwire", header).is_file()
assert ctypes.CDLL(package / "lib/libstepwire.so").stepwire_check(b"", 0, None) == 1
distribution = importlib.metadata.distribution("stepwire")
assert distribution.metadata["License-Expression"] == "Apache-2.0"
assert "Apache License" in distribution.read_text("licenses/LICENSE")
try:
    stepwire.Server("rdma://127.0.0.1:0")
except stepwire.StepwireError as error:
    assert error.code == "transport_unavailable", error
else:
    sys.exit("rdma:// listens without libibverbs")
print(f"Python {platform.python_version()}, numpy {numpy.__version__}")
"""


class Environment:
    """A new virtual environment."""

    def __init__(self, python: str, folder: Path) -> None:
        subprocess.run([python, "-m", "venv", folder], env=ENVIRON, check=True)
        self.folder = folder

    def run(self, program: str, *arguments: str | Path, timeout: int = COMMAND_SECONDS) -> str:
        command = [str(each) for each in (self.folder / "bin" / program, *arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=ENVIRON, capture_output=True, text=True, timeout=timeout
        )
        if done.returncode:
            sys.exit(f"{shlex.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    @contextlib.contextmanager
    def serve(self, url: str) -> Iterator[str]:
        """Runs `stepwire serve`, and gives the URL to dial."""
        command = [str(self.folder / "bin/stepwire"), "serve", "--listen", url]
        with subprocess.Popen(
            command, cwd=self.folder, env=ENVIRON, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stdout
                line = server.stdout.readline()
                assert line.startswith("listening on "), line
                yield line.split()[-1]
            finally:
                server.terminate()
        assert server.returncode == 0, f"stepwire serve ended with {server.returncode}"


def readme_example() -> tuple[str, str]:
    """The README's first program, and what its last comment says that it prints."""
    found = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert found
    assert '"local://"' in found[1]
    return found[1], found[1].rpartition("#")[2].strip()


def try_out(environment: Environment, way: str) -> None:
    versions = environment.run("python", "-c", INSPECTION)
    program, expected = readme_example()
    with (
        environment.serve(f"shm://install-{secrets.token_hex(4)}") as shm,
        environment.serve("tcp://127.0.0.1:0") as tcp,
    ):
        for url in ("local://", shm, tcp):
            example = program.replace("local://", url)
            said = environment.run("python", "-W", "error", "-c", example, timeout=EXAMPLE_SECONDS)
            assert said == expected, f"on {url} the example printed {said!r}, not {expected!r}"
    print(f"{way}: works on {versions}", flush=True)


def try_linking(environment: Environment) -> None:
    """Builds the C++ example against the installed package, and trains on it."""
    example, program = ROOT / "examples/own_server", environment.folder / "own_server"
    flags = shlex.split(environment.run("stepwire", "config", "--cflags", "--libs"))
    compiling = ["c++", "-std=c++17", str(example / "server.cpp"), *flags, "-o", str(program)]
    subprocess.run(compiling, env=ENVIRON, check=True)
    url = f"shm://install-{secrets.token_hex(4)}"
    with subprocess.Popen([program, url], env=ENVIRON, stdout=subprocess.DEVNULL) as server:
        try:
            said = environment.run("python", example / "train.py", url, "0", "1")
        finally:
            server.terminate()
    assert re.search("[0-9a-f]{32}", said), said
    print("wheel: the C++ example builds against it, and trains", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for way in WAYS:
        parser.add_argument(f"--{way}", metavar="PYTHON", help=f"try the {way} on this interpreter")
    parser.add_argument("--built", type=Path, metavar="FILE", help="a wheel that is built already")
    options = parser.parse_args()
    if options.built and not options.wheel:
        options.wheel = sys.executable
    if not any(vars(options).values()):
        return argparse.Namespace(built=None, **dict.fromkeys(WAYS, sys.executable))
    return options


def check_installs(options: argparse.Namespace, scratch: Path) -> None:
    builder = Environment(options.wheel or sys.executable, scratch / "builder")
    builder.run("pip", "install", "build")
    built = scratch / "dist"
    builder.run("pyproject-build", "--sdist", "--outdir", built, ROOT)
    [sdist] = built.glob("*.tar.gz")

    if options.wheel:
        if not options.built:
            builder.run("pip", "wheel", "--no-cache-dir", "--no-deps", "--wheel-dir", built, sdist)
        [wheel] = [options.built.resolve()] if options.built else built.glob("*.whl")
        for index, numpy in enumerate(("numpy==1.26.*", "numpy>=2")):
            environment = Environment(options.wheel, scratch / f"wheel{index}")
            environment.run("pip", "install", "--only-binary", ":all:", wheel, numpy)
            try_out(environment, "wheel")
        try_linking(environment)
    for way, source in (("sdist", str(sdist)), ("git", f"git+{ROOT.as_uri()}")):
        if python := getattr(options, way):
            environment = Environment(python, scratch / way)
            # An empty cache, so that pip builds this very source.
            environment.run("pip", "install", "--cache-dir", scratch / f"{way}-cache", source)
            try_out(environment, way)

    (ROOT / "dist").mkdir(exist_ok=True)
    for package in (sdist, *scratch.glob("**/stepwire-*.whl")):
        shutil.copy(package, ROOT / "dist")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="stepwire-install-") as temporary:
        check_installs(parse_options(), Path(temporary))
