"""A machine without libibverbs gets everything but rdma://."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import cython_cmake
import numpy as np

import stepwire as sw

ROOT = Path(__file__).parents[2]
PACKAGE = Path(sw.__file__).parent

PROGRAM = """
import sys, stepwire as sw
assert sw.__file__.startswith(sys.argv[1])
with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
    assert client.table("items", 1).session().commit([1], [[1.0]]) == 0
    for start in (sw.Server, sw.connect):
        try:
            start(server.urls[0].replace("tcp", "rdma"))
        except sw.StepwireError as error:
            print(error)
"""


def test_the_build_leaves_rdma_out(tmp_path):
    tools = Path(sys.executable).parent
    configure = [tools / "cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja"]
    configure += [
        f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_MODULE_PATH={Path(cython_cmake.__file__).parent / 'cmake'}",
        # Headers are looked for under an empty folder.
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path / 'nothing'}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
        f"-DPython_INCLUDE_DIR={sysconfig.get_path('include')}",
        f"-DPython_NumPy_INCLUDE_DIR={np.get_include()}",
    ]
    assert "Building without rdma://" in subprocess.check_output(configure, text=True)
    commands = subprocess.check_output(
        [tools / "ninja", "-C", tmp_path, "-t", "commands"], text=True
    )
    assert "transports/shm/_stream" in commands
    assert "transports/rdma" not in commands
    assert "ibverbs" not in commands


def test_the_rest_works_and_rdma_says_what_to_install(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "stepwire")
    for module in copy.glob("transports/rdma/*.so"):
        module.unlink()
    assert not [module for module in copy.rglob("*.so") if b"libibverbs" in module.read_bytes()]
    said = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, tmp_path],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    assert said.count("apt install libibverbs-dev") == said.count("[transport_unavailable]") == 2
