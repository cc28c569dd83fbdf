"""Finds whether a log that did not wait for the disk may have lost what its server acknowledged."""

import logging
import secrets
from pathlib import Path

from stepwire.log._changes import Doubted, Trusted
from stepwire.server.journal._recovery import Recovered
from stepwire.server.shard._shard import Shard

log = logging.getLogger("stepwire")

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def boot_id() -> str:
    """Names this run of the kernel, whose cache keeps what a killed process has written."""
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return secrets.token_hex(16)  # Every unclean stop then counts as the machine's.


def doubt_or_trust(shard: Shard, found: Recovered, path: Path, accept_loss: bool) -> None:
    """A loss ends the tables' sessions, and keeps out new ones unless it is accepted."""
    if (cause := _cause_of_loss(found)) is not None:
        log.warning("%r may lack its last acknowledged changes: %s", str(path), cause)
        shard.apply(Doubted())
    if not (doubted := sorted(table.name for table in shard.catalog.tables if table.is_doubted)):
        return
    tables = repr(doubted[0]) + (f" and {len(doubted) - 1} more" if doubted[1:] else "")
    if accept_loss:
        log.warning("as the loss is accepted, table %s can be trained as it is", tables)
        shard.apply(Trusted())
    else:
        log.warning(
            "table %s may have lost changes, and can be read but not trained; load a checkpoint, "
            "or start the server with --accept-loss to train on what is left",
            tables,
        )


def _cause_of_loss(found: Recovered) -> str | None:
    if found.start.boot is None or (found.has_stopped and not found.cut_off):
        return None
    if found.start.boot != boot_id():
        return "its server had --no-fsync, and did not stop cleanly before its machine did"
    if found.has_hole or found.cut_off:
        return "its server had --no-fsync, and a part of its log never reached the disk"
    return None
