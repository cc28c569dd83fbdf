from stepwire.store._store import Store

class ServedRows:
    def __init__(self, store: Store, dim: int) -> None: ...
