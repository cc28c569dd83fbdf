"""stepwire's public API, against `stepwire serve`. Arguments: WORKLOAD URL... [in_place]."""

import contextlib
import dataclasses
import sys

from perf import harness
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WORKLOADS


def main(name: str, *words: str) -> None:
    workload = dataclasses.replace(WORKLOADS[name], in_place="in_place" in words)
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(harness.serving(each))[1] for each in words if "://" in each]
        measured = measure(workload, urls, timeout=120)
    print(measured.describe_server())
    harness.report(measured.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
