"""A machine without libibverbs gets everything but rdma://. tests/library builds on one."""

import subprocess
import sys

from tests.support.commands import WITHOUT_LIBIBVERBS

PROGRAM = """
import stepwire as sw
with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
    assert client.table("items", 1).session().commit([1], [[1.0]]) == 0
    for start in (sw.Server, sw.connect, sw.transports.listen, sw.transports.dial):
        try:
            start(server.urls[0].replace("tcp", "rdma"))
        except sw.StepwireError as error:
            print(error)
"""


def test_the_rest_works_and_rdma_says_what_to_install(private):
    command = [*private("ip link set lo up"), WITHOUT_LIBIBVERBS, sys.executable, "-c", PROGRAM]
    said = subprocess.check_output(command, text=True)
    assert said.count("apt install libibverbs-dev") == said.count("[transport_unavailable]") == 4
