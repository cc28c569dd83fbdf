from stepwire.store._store import PluginStorage

class PythonStorage(PluginStorage):
    def __init__(self, store: object) -> None: ...
