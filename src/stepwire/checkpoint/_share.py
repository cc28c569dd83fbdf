"""Opens one directory of a checkpoint, and reads its parts, each checked before it is given out."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from stepwire._disk import _files
from stepwire.checkpoint import _manifest
from stepwire.checkpoint._manifest import FILE_NAME, Manifest, PartEntry, TableEntry
from stepwire.checkpoint._part import Layout, Part
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_PARTS_AHEAD = 2


@dataclass(frozen=True)
class PartFile:
    path: Path
    entry: PartEntry
    layout: Layout

    def read(self) -> Part:
        with _files.explained("read a part of the checkpoint", "nothing was changed"):
            try:
                size = self.path.stat().st_size
            except FileNotFoundError:
                raise _manifest.damaged(self.path, "is missing") from None
            if size != self.entry.bytes:
                raise _manifest.damaged(self.path, f"has {size:,} of {self.entry.bytes:,} bytes")
            data = self.path.read_bytes()
        if _manifest.checksum(data) != self.entry.xxh3:
            raise _manifest.damaged(self.path, "does not match its checksum")
        try:
            return Part(self.layout, data)
        except StepwireError as fault:
            raise _manifest.damaged(self.path, f"cannot be used, as {fault.message}") from None


def read_ahead(files: Iterable[PartFile]) -> Iterator[Part]:
    """Reads and checks the next parts on another thread, while the caller uses this one."""
    with ThreadPoolExecutor(1, "stepwire-reader") as reader:
        coming: deque[Future[Part]] = deque()
        for file in files:
            coming.append(reader.submit(file.read))
            if len(coming) > _PARTS_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


@dataclass(frozen=True)
class Share:
    """One directory: all that a client saved, or one server's share."""

    directory: Path
    manifest: Manifest

    def files(self, table: TableEntry) -> list[PartFile]:
        layout = Layout.of(table.settings)
        return [PartFile(self.directory / entry.file, entry, layout) for entry in table.parts]


def sealed_ids(directory: Path) -> list[str]:
    """The ids of shares that were written whole, and whose client was lost before publishing."""
    return [
        path.parent.name.removeprefix("parts-") for path in directory.glob(f"parts-*/{FILE_NAME}")
    ]


def open_share(directory: Path, checkpoint_id: str | None = None) -> Share:
    """The published share, or the sealed one that has this id."""
    if checkpoint_id is not None and checkpoint_id in sealed_ids(directory):
        sealed = directory / _manifest.parts_directory(checkpoint_id)
        return Share(directory, _manifest.read(sealed))
    return Share(directory, _manifest.read(directory))


def open_whole_share(directory: Path, checkpoint_id: str | None = None) -> Share:
    """Refuses a delta, since a server reads one directory, and would lose the other rows."""
    share = open_share(directory, checkpoint_id)
    if share.manifest.base is not None:
        raise error(
            Code.BAD_CHECKPOINT,
            f"{str(directory)!r} is a delta, and not a server's share; client.load() reads deltas",
        )
    return share
