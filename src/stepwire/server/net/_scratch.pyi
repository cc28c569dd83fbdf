from stepwire.coordinator._steps import Workspace
from stepwire.store._store import Storage

class Scratch:
    workspace: Workspace
    def __init__(self, storage: Storage, held_bytes_max: int) -> None: ...
