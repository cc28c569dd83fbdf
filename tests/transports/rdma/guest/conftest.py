import pytest

from stepwire.testing._inherited import forget_inherited
from tests.transports.rdma.guest.fabric import Fabric


def pytest_configure():
    forget_inherited()


@pytest.fixture
def fabric():
    with Fabric() as made:
        yield made
