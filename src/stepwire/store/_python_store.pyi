from stepwire.store._settings import TableSettings
from stepwire.store._store import Store

class PythonStore(Store):
    def __init__(self, store: object, name: str, settings: TableSettings) -> None: ...
