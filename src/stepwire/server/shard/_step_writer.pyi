from collections.abc import Callable

from stepwire.coordinator._events import Event
from stepwire.coordinator._steps import StepSink
from stepwire.server.shard._journal import Journal

class StepWriter(StepSink):
    journal: Journal
    def __init__(self, on_event: Callable[[int, Event], object]) -> None: ...
