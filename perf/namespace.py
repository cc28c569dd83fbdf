"""Runs a command in a network namespace that has only loopback, and ends with the command."""

import os
import shutil
import subprocess

_IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
# brpc looks up the host's name, and this one needs no name server.
_SETUP = '"$0" link set lo up && hostname localhost && exec "$@"'


def isolated(*command: str) -> list[str]:
    as_root = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--net", "--uts", "sh", "-c", _SETUP, _IP, *command]


def why_unavailable() -> str | None:
    try:
        tried = subprocess.run(isolated("true"), capture_output=True, text=True)
    except FileNotFoundError as missing:
        return str(missing)
    return tried.stderr.strip() if tried.returncode else None
