"""What the wheel carries, and what a build from the source tree installs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from stepwire.wire._codes import Code
from tests.library import c
from tests.library.building import LIBRARY, ROOT, build, cmake, config
from tests.support.commands import WITHOUT_LIBIBVERBS

HERE = Path(__file__).parent
TRAINED = f"{version('stepwire')}: step 0 left -1\ntransport_unavailable: "


def output_of(program):
    return subprocess.run([program], capture_output=True, text=True, env={}).stdout


def pkg_config(folder):
    environment = os.environ | {"PKG_CONFIG_PATH": str(folder)}
    command = ["pkg-config", "--cflags", "--libs", "stepwire"]
    return shlex.split(subprocess.check_output(command, env=environment, text=True))


def test_a_c99_program(tmp_path):
    assert output_of(build(HERE / "alone.c", tmp_path)).startswith(TRAINED)


def test_the_cpp17_header(tmp_path):
    assert subprocess.run([build(HERE / "wrapper.cpp", tmp_path, "-pthread")]).returncode == 0


def test_the_library_needs_neither_python_nor_libibverbs():
    needed = re.findall(
        r"NEEDED.*\[(.*?)[.-]", subprocess.check_output(["readelf", "-d", LIBRARY], text=True)
    )
    assert (
        {"libc"}
        <= set(needed)
        <= {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "librt", "libpthread", "ld"}
    )
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", LIBRARY], text=True)
    assert not re.findall(r" _?(?:Py|ibv_)\w*", undefined)


def test_it_exports_the_functions_of_its_header_and_the_modules_have_no_copy():
    def defined(path):
        return subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)

    assert set(re.findall(r"stepwire_(\w+)@@STEPWIRE_1\b", defined(LIBRARY))) == set(c.FUNCTIONS)
    for module in LIBRARY.parents[1].rglob("_*.so"):
        assert "stepwire" not in defined(module), module


def test_the_statuses_are_the_protocols():
    listed = c.HEADER.partition("typedef struct stepwire_error")[0]
    for name in re.findall(r"STEPWIRE_(\w+) = ", listed):
        assert c.CONSTANTS[name] == Code[name]
        assert c.status_name(Code[name]).decode() == name.lower()
    assert c.status_name(-5) == b"unknown"


def test_the_flags_come_alone_or_together():
    cflags, libs, cmakedir = (config(flag) for flag in ("--cflags", "--libs", "--cmakedir"))
    assert config("--cmakedir", "--libs", "--cflags") == f"{cflags.strip()} {libs}{cmakedir}"
    refused = subprocess.run(
        [sys.executable, "-m", "stepwire", "config"], capture_output=True, text=True
    )
    assert (refused.returncode, refused.stdout, "--cflags" in refused.stderr) == (1, "", True)


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("é,1", "cc {source} $({config} --cflags --libs)"),
        ("a b'$c", 'eval "cc {source} $({config} --cflags --libs)"'),
    ],
)
def test_the_package_can_be_anywhere(tmp_path, folder, line):
    shutil.copytree(LIBRARY.parents[1], tmp_path / folder / "stepwire")
    line = line.format(source="alone.c", config="$PYTHON -m stepwire config")
    shutil.copy(HERE / "alone.c", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / folder), "PYTHON": sys.executable}
    subprocess.run(line, shell=True, cwd=tmp_path, env=environment, check=True)
    assert os.fsencode(folder) in (tmp_path / "a.out").read_bytes()
    assert output_of(tmp_path / "a.out").startswith(TRAINED)


def test_pkg_config(tmp_path):
    flags = pkg_config(config("--pkgconfigdir").removesuffix("\n"))
    subprocess.run(["cc", HERE / "alone.c", *flags, "-o", tmp_path / "alone"], check=True)
    assert output_of(tmp_path / "alone").startswith(TRAINED)


def configure_without_libibverbs(private, folder):
    under = [*private(), WITHOUT_LIBIBVERBS]
    said = cmake("-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", under=under)
    assert "Building without rdma://" in said
    return under


def test_a_build_without_libibverbs_leaves_it_out(private, tmp_path):
    configure_without_libibverbs(private, tmp_path)
    compiled = "".join(path.read_text() for path in tmp_path.rglob("unity_*.cxx"))
    assert ("no_verbs.cpp" in compiled, "rdma/verbs/" in compiled) == (True, False)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_cmake_installs_from_the_source_tree(private, tmp_path):
    cmake(
        "--build",
        tmp_path / "build",
        under=configure_without_libibverbs(private, tmp_path / "build"),
    )
    cmake("--install", tmp_path / "build", "--prefix", prefix := tmp_path / "prefix")
    shutil.rmtree(tmp_path / "build")
    flags = pkg_config(next(prefix.rglob("stepwire.pc")).parent)
    subprocess.run(["cc", HERE / "alone.c", *flags, "-o", tmp_path / "alone"], check=True)
    assert output_of(tmp_path / "alone").startswith(f"{TRAINED}rdma:// needs libibverbs")
    cmake(
        "-S", ROOT / "examples/own_server", "-B", tmp_path / "own", f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    cmake("--build", tmp_path / "own")
    assert str(prefix) in subprocess.check_output(["ldd", tmp_path / "own/server"], text=True)
