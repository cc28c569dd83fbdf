import pytest

from tests.client.shards import Shards


@pytest.fixture(params=[1, 3], ids=["1 shard", "3 shards"])
def shards(request):
    with Shards(request.param) as made:
        yield made
