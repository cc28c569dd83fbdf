"""Boots the soft-RoCE guest once, and runs the shared suite and guest/ in it."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.library.building import build
from tests.support.sites import unavailable

ROOT = Path(__file__).parents[3]
GUEST_SECONDS = 900
WITH_AN_END_IN_C = [
    "python_listens_and_c_dials",
    "a_loop_on_the_descriptors_never_waits_inside_a_call",
]


@pytest.mark.timeout(GUEST_SECONDS + 300)  # The first run downloads a kernel.
def test_on_soft_roce(capfd):
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        pytest.skip("the soft-RoCE guest needs x86-64 Debian; run `make test` in such a container")
    packages = subprocess.run([ROOT / "ci/softroce-packages"], capture_output=True, text=True)
    if packages.returncode:
        unavailable(packages.stderr.strip())
    # The guest sees the checkout, and would take minutes to compile this.
    (folder := ROOT / "build/guest").mkdir(parents=True, exist_ok=True)
    settings = {
        "OWN_SERVER": str(build(ROOT / "examples/own_server/server.cpp", folder)),
        "STEPWIRE_TEST_URLS": "rdma://192.0.2.1:0",
        "STEPWIRE_TEST_LIGHT": "1",
        "SOFTROCE_TIMEOUT": str(GUEST_SECONDS),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Every import takes seconds there.
    }
    command = [ROOT / "ci/softroce-run", sys.executable, "-m", "pytest", "-p", "pytest_timeout"]
    command += ["--timeout=300", "--confcutdir=tests/transports/rdma/guest", "-rs", "--tb=short"]
    command += ["--pyargs", "stepwire.testing", "tests/transports/rdma/guest"]
    command += ["tests/server/test_conformance.py"]
    command += [f"tests/library/test_messages.py::test_{name}" for name in WITH_AN_END_IN_C]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode
    output, errors = capfd.readouterr()
    if status == 125 and "cannot download" in errors:
        unavailable(errors.strip())
    assert status == 0, output + errors
    summary = output.splitlines()[-1].strip("= ")
    assert "skipped" not in summary, output
    with capfd.disabled():
        print(f" in the guest: {summary} ", end="")
