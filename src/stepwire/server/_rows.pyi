from stepwire.coordinator._steps import Sink
from stepwire.store._store import Store

class ServedRows(Sink):
    def __init__(self, store: Store, dim: int) -> None: ...
