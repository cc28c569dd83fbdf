import pytest

from stepwire.wire._messages import Open, Terms
from tests.coordinator.tables import Tables
from tests.support.sites import raises


@pytest.mark.parametrize("world", [1, 3000])
def test_a_table_remembers_the_connections_of_its_ranks_and_of_1024_more_clients(world):
    tables, tickets = Tables("ab"), iter(range(1, 10_000))

    def open_as(client, connection):
        request = Open(Terms(world), client % world, client)
        return tables.open(request, next(tickets), connection, 7)

    for client in range(1, world + 1025):
        open_as(client, connection=2)
    with raises("fenced", "newer connection"):
        open_as(1, connection=1)
    open_as(world + 1025, connection=2)
    assert open_as(1, connection=1).session == 7
