"""The inputs that are kept: a zip of those that reach the most, and a file for each finding."""

import zipfile
from pathlib import Path

KEPT = Path(__file__).parent / "inputs"


def corpus(name):
    with zipfile.ZipFile(KEPT / f"{name}.zip") as archive:
        return {member: archive.read(member) for member in archive.namelist()}


def findings(name):
    return sorted((KEPT / name).glob("*"))


def keep(name, files):
    with zipfile.ZipFile(KEPT / f"{name}.zip", "w") as archive:
        for file in sorted(files):
            member = zipfile.ZipInfo(file.name[:12])  # With no date, so that the bytes repeat.
            archive.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED)
