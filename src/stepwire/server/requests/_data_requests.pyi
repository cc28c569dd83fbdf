from stepwire.server.net._dispatch import Operation
from stepwire.server.shard._catalog import Catalog

def data_operations(catalog: Catalog) -> dict[int, Operation]: ...
