from stepwire.store._store import Storage

class PythonStorage(Storage):
    def __init__(self, store: object) -> None: ...
