"""stepwire, through its public API, against `stepwire serve`. Arguments: WORKLOAD URL."""

import sys

from perf import harness
from stepwire.cli._bench import measure
from stepwire.cli._workloads import WORKLOADS


def main(name: str, listen: str) -> None:
    with harness.serving(listen) as (_, url):
        harness.report(measure(WORKLOADS[name], [url], timeout=120))


if __name__ == "__main__":
    main(*sys.argv[1:])
