"""The manual covers the whole surface, its links lead somewhere, and the README lists its pages."""

import re

import pytest

from tests.pins import surface

DOCS = surface.ROOT / "docs"
README = surface.ROOT / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


def chapter(title):
    """What the API reference has under this second-level heading."""
    return (DOCS / "api.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def code_words(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def entry(path):
    """The sections that have this name in their heading, or in a table's first column."""
    module, _, name = path.rpartition(".")
    naming = re.compile(rf"\A[^\n]*`{name}`|^\| [^|]*`{name}[(`]", re.MULTILINE)
    return "".join(filter(naming.search, chapter(module).split("\n### ")))


def test_the_reference_has_every_name_member_and_argument():
    for path, target in surface.exports().items():
        members = surface.members(target) if target.is_class else {}
        names = {target.name, *members}
        for function in surface.functions(target):
            if function.name == "__init__" or not function.name.startswith("_"):
                names |= {each.name for each in function.parameters} - {"self", "cls"}
        wanted = {name for name in names if not name.startswith("_")}
        assert not wanted - code_words(entry(path)), path


def test_the_reference_has_every_command_and_flag():
    for command, parser in surface.commands().items():
        [row] = re.findall(rf"^\| `{command}[^a-z`]*` \|([^|]*)", chapter("Commands"), re.MULTILINE)
        flags = {flag for each in surface.arguments(parser) for flag in each.option_strings}
        assert code_words(row) == flags, command


def test_the_reference_has_every_variable_and_macro():
    listed = set(re.findall(r"STEPWIRE_\w+", chapter("Environment variables")))
    assert listed == set(surface.variables())
    macros = re.findall(r"#define (\w+) ", "\n".join(surface.describe_header()))
    assert set(re.findall(r"STEPWIRE_\w+", chapter("store.h"))) == set(macros)


def test_troubleshooting_has_a_cause_and_a_remedy_for_every_code():
    page = (DOCS / "troubleshooting.md").read_text()
    listed = re.findall(r"^\| `([a-z_]+)` \| [^|]+ \| [^|]+ \|$", page, re.MULTILINE)
    assert sorted(listed) == sorted(each.code for each in surface.error_codes())


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", README.read_text().split("\n## Manual\n")[1])
    assert set(listed) == {page.name for page in DOCS.glob("*.md")}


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
