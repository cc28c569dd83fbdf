"""`stepwire stats`."""

import argparse
import bisect
import itertools
import json
from typing import Any

import stepwire as sw
from stepwire.cli import _servers
from stepwire.cli._moving import counted
from stepwire.cli._terminal import complain, in_units, print_columns, say
from stepwire.formats._rows import listing

_HEADINGS = ("TABLE", "DIM", "ROWS", "MEMORY", "CLOCK", "MEAN", "P50", "P99", "SESSION")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Shows each server's tables: rows, memory, clock, the time from a step's first chunk until "
        "it is applied, and the session with the ranks that it waits for. The exit status is 1 if "
        "a server does not answer; the others are still shown."
    )
    _servers.add_urls(parser, "any servers, in any order (default: STEPWIRE_SERVERS)", 5)
    parser.add_argument("--json", action="store_true", help="print every figure, for a program")


def run(options: argparse.Namespace) -> int:
    urls = _servers.required(options.urls)
    servers = _servers.ask_each(lambda url: _ask(url, options.timeout), urls)
    if options.json:
        print(json.dumps(servers))
    for server in servers:
        if "error" in server:
            complain(f"{server['message']} [{server['error']}]")
        elif not options.json:
            _show(server)
    return any("error" in server for server in servers)


def _ask(url: str, timeout: float) -> dict[str, Any]:
    try:
        with sw.connect(url, timeout) as client:
            return client.stats()[0]
    except sw.StepwireError as failure:
        return {"url": url, "error": failure.code, "message": failure.message}


def summarize(server: dict[str, Any]) -> str:
    if not (count := len(server["tables"])):
        return "no tables"
    limit = f" of {in_units(server['max_memory'])}" if server["max_memory"] else ""
    tables = f"{counted(count, 'table')} in {in_units(server['bytes'])}{limit}"
    return f"shard {server['shard']} of {server['shards']}, {tables}"


def _show(server: dict[str, Any]) -> None:
    say(f"{server['url']}: {summarize(server)}")
    if lag := server["following"]:
        behind = f"{lag['lag_steps']:,} steps and {lag['lag_seconds']:.2f} s"
        say(f"it follows {lag['leader']}, and is {behind} behind")
        if stopped := lag["stopped"]:
            say(f"it has stopped following ({stopped['code']}): {stopped['message']}")
    rows = [
        [
            repr(table["name"]),
            f"{table['dim']:,}",
            "-" if table["rows"] is None else f"{table['rows']:,}",
            "-" if table["bytes"] is None else in_units(table["bytes"]),
            f"{table['clock']:,}",
            *_latency(table["latency"], server["latency_bounds"]),
            "doubted: needs a load or --accept-loss"
            if table["doubted"]
            else _session(table["session"]),
        ]
        for table in server["tables"]
    ]
    if rows:
        print_columns([_HEADINGS, *rows], "<>>>>>>><")


def _latency(latency: dict[str, Any], bounds: list[float]) -> list[str]:
    """The mean, then the buckets of the median and of the 99th percentile."""
    up_to = list(itertools.accumulate(latency["counts"]))
    if not (steps := up_to[-1]):
        return ["-"] * 3
    buckets = [*(f"<{_duration(bound)}" for bound in bounds), f">{_duration(bounds[-1])}"]
    quantiles = [buckets[bisect.bisect_left(up_to, steps * percent / 100)] for percent in (50, 99)]
    return [_duration(latency["total_seconds"] / steps), *quantiles]


def _duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        if round(seconds * scale) < 1000:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.0f} s"


def _session(session: dict[str, Any] | None) -> str:
    if session is None:
        return "none"
    job = "" if session["job"] is None else f", job {session['job']!r}"
    parts = [f"{session['mode']}, world {session['world']:,}{job}"]
    if session["awaited"]:
        age = f" {_duration(session['waiting_seconds'])}" if session["waiting_seconds"] else ""
        parts.append(f"waiting{age} for {_ranks(session['awaited'])}")
    for state in ("unopened", "disconnected"):
        if session[state]:
            parts.append(f"{_ranks(session[state])} {state}")
    return "; ".join(parts)


def _ranks(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listing(ranks)}"
