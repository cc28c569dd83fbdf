import pytest

from tests.library import c


@pytest.fixture
def coordinator():
    made = c.result(c.coordinator_create, None)
    yield made
    c.coordinator_destroy(made)
