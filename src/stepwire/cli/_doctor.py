"""`stepwire doctor`."""

import argparse

import stepwire as sw
from stepwire._machine._checks import Finding, examine
from stepwire.cli import _servers
from stepwire.cli._stats import summarize
from stepwire.cli._terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Checks /dev/shm, huge pages, vector instructions, RDMA devices and ulimit -l as this "
        "process finds them, and connects to each URL. A warning costs speed or room. A problem "
        "keeps something from working, and makes the exit status 1."
    )
    _servers.add_urls(parser, "servers to try (default: STEPWIRE_SERVERS, if it is set)", 5)


def run(options: argparse.Namespace) -> int:
    urls = _servers.listed(options.urls)
    findings = examine(needs_rdma=any(url.lower().startswith("rdma:") for url in urls))
    findings += _servers.ask_each(lambda url: _try(url, options.timeout), urls)
    for finding in findings:
        say(f"{finding.level:9}{finding.subject}: {finding.found}")
        if finding.remedy:
            say(f"{'':9}{finding.remedy}")
    return any(finding.level == "problem" for finding in findings)


def _try(url: str, timeout: float) -> Finding:
    try:
        with sw.connect(url, timeout) as client:
            return Finding("ok", url, f"it answers; {summarize(client.stats()[0])}")
    except (sw.StepwireError, ValueError) as failure:
        return Finding("problem", url, str(failure))  # The failure says what to do.
