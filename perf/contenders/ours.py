"""stepwire's public API, against `stepwire serve`. Arguments: WORKLOAD URL [in_place]."""

import dataclasses
import sys

from perf import harness
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WORKLOADS


def main(name: str, listen: str, in_place: str = "") -> None:
    workload = dataclasses.replace(WORKLOADS[name], in_place=bool(in_place))
    with harness.serving(listen) as (_, url):
        measured = measure(workload, [url], timeout=120)
    print(measured.describe_server())
    harness.report(measured.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
