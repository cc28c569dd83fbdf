"""The manual covers the whole surface, its links lead somewhere, and the README lists its pages."""

import re
import subprocess
import sys

import pytest

from tests.pins import reference, surface

DOCS = surface.ROOT / "docs"
README = surface.ROOT / "README.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def chapter(title):
    """What the page of commands has under this second-level heading."""
    return (
        (DOCS / "reference/commands.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    )


def code_words(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_python_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.render(), "run `make pins`"
    assert all(reference.docstring(*each) for each in surface.exports().items())


def test_the_site_builds_with_no_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=surface.ROOT, check=True)
    assert "fresh_scores" in (tmp_path / "search/search_index.json").read_text()


def test_the_reference_has_every_command_and_flag():
    for command, parser in surface.commands().items():
        [row] = re.findall(rf"^\| `{command}[^a-z`]*` \|([^|]*)", chapter("Commands"), re.MULTILINE)
        flags = {flag for each in surface.arguments(parser) for flag in each.option_strings}
        assert code_words(row) == flags, command


def test_the_reference_has_every_variable_and_macro():
    listed = set(re.findall(r"STEPWIRE_\w+", chapter("Environment variables")))
    assert listed == set(surface.variables())
    macros = re.findall(r"#define (\w+) ", "\n".join(surface.describe_header("store.h")))
    assert set(macros) <= code_words(prose(DOCS / "guides/stores.md"))


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/\w+/(\w+\.md)\)", README.read_text().split("\n## Manual\n")[1])
    assert set(listed) == {page.name for page in DOCS.rglob("*.md")}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
