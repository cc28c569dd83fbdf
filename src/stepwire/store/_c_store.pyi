from stepwire.store._settings import TableSettings
from stepwire.store._store import Store

def check_capsule(store: object) -> bool: ...

class CStore(Store):
    def __init__(self, capsule: object, name: str, settings: TableSettings) -> None: ...
