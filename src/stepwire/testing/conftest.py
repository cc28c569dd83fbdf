"""Runs each test on every transport under test that it applies to."""

from collections.abc import Iterator

import pytest

from stepwire.testing._inherited import forget_inherited
from stepwire.testing._settings import urls_under_test
from stepwire.testing._sites import Site
from stepwire.transports._registry import takes_gil


def pytest_configure(config: pytest.Config) -> None:
    forget_inherited()
    config.addinivalue_line("markers", "without_gil: not for transports written in Python")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for fixture in {"site", "remote"}.intersection(metafunc.fixturenames):
        urls = urls_under_test()
        if fixture == "remote":
            urls = [url for url in urls if not url.startswith("local://")]
        metafunc.parametrize(fixture, urls, indirect=True, ids=_scheme_of)
    if "url" in metafunc.fixturenames:
        metafunc.parametrize("url", urls_under_test(), ids=_scheme_of)


def _scheme_of(url: str) -> str:
    return url.partition(":")[0]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    deselected = [
        item
        for item in items
        if isinstance(item, pytest.Function)
        and item.get_closest_marker("without_gil")
        and takes_gil(str(item.callspec.params["remote"]))
    ]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]


@pytest.fixture
def site(request: pytest.FixtureRequest) -> Iterator[Site]:
    """A server on each transport. Its ranks are processes, or for local:// threads."""
    with Site(request.param) as made:
        yield made


@pytest.fixture
def remote(request: pytest.FixtureRequest) -> Iterator[Site]:
    """Takes the place of `site` for what needs the server in a process of its own."""
    with Site(request.param) as made:
        yield made
