import subprocess

import pytest

from tests.client.conftest import shards  # noqa: F401
from tests.recovery.conftest import data, running  # noqa: F401
from tests.support.exports import stepwire  # noqa: F401
from tests.support.sites import unavailable


@pytest.fixture
def private():
    """The start of a command line that runs `script`, and then the rest, in new namespaces."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        unavailable("this machine allows no user namespaces")
    return lambda script="": [*unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh"]
