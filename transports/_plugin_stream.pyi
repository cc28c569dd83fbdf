from stepwire.transports import _interface
from stepwire.transports._stream import Stream

class PluginStream(Stream):
    def __init__(self, plugin: _interface.Stream, scheme: str) -> None: ...
