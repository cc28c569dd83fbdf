from stepwire.coordinator._steps import Workspace
from stepwire.server.net._loop import IdleWork

class EarlyLookups(IdleWork):
    def __init__(self, workspace: Workspace) -> None: ...
