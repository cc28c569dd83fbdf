"""Gives the site the README as its front page, and a page for each source that the manual links to.

The manual's links are written for the repository, where they must work too.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def place_of(source: Path) -> str:
    if source.is_relative_to(ROOT / "docs"):
        return str(source.relative_to(ROOT / "docs"))
    if source == ROOT / "README.md":
        return "index.md"
    return f"source/{source.relative_to(ROOT)}".removesuffix(".md") + ".md"


def markdown_of(source: Path) -> str:
    if source.suffix == ".md":
        return source.read_text()
    shown = sorted(filter(Path.is_file, source.iterdir())) if source.is_dir() else [source]
    listings = [f"## {f.name}\n\n````{f.suffix[1:]}\n{f.read_text()}````" for f in shown]
    return "\n\n".join([f"# {source.relative_to(ROOT)}", *listings])


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]

    def relinked(source: Path) -> str:
        def follow(link: re.Match[str]) -> str:
            target = (source.parent / link[0]).resolve()
            if (
                target.exists()
                and target not in sources
                and not target.is_relative_to(ROOT / "docs")
            ):
                sources.append(target)
            return os.path.relpath(place_of(target), Path(place_of(source)).parent)

        text = markdown_of(source)
        return LINK.sub(follow, text) if source.suffix == ".md" else text

    for source in sources:  # It grows as links are followed.
        if (old := files.get_file_from_path(place_of(source))) is not None:
            files.remove(old)
        files.append(File.generated(config, place_of(source), content=relinked(source)))
    return files
