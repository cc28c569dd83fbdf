"""A table's steps with no store, which take events as a shard has them do."""

from stepwire.coordinator._events import Replaced, Started, Stepped, SteppedTable
from stepwire.coordinator._opens import Opens
from stepwire.coordinator._replay import check_event, check_step
from stepwire.coordinator._steps import Steps, StepSink, Workspace


class Tables(dict):
    """By name. `heard` has the events that opens have caused, each with its table's name."""

    def __init__(self, names="a", clock=0):
        workspace, self.heard = Workspace(1 << 20), []
        super().__init__({name: Steps(name, 2, workspace, StepSink()) for name in names})
        for steps in self.values():
            steps.take(Replaced(clock, 0, 0, 1, False))
        self.lead = self[names[0]]
        self._opens = Opens(self.lead)

    def open(self, request, ticket, connection, unused_id):
        """The session is on all the tables."""
        others = tuple(self.values())[1:]
        return self._opens.open(request, others, ticket, connection, unused_id, self.apply)

    def apply(self, steps, event):
        names = event.others if isinstance(event, Started) else None
        check_event(steps, event, others := tuple(self[name] for name in names or ()))
        steps.take(event, others)
        self.heard.append((steps.name, event))

    def step(self, session, rank, step, skipped="", is_undoable=False):
        parts = [
            SteppedTable(0, steps.clock, 0, 2, 0, name in skipped, is_undoable)
            for name, steps in self.items()
        ]
        stepped = Stepped(0, session, step, 5, rank, 1, False, parts)
        check_step(self.lead, stepped, list(self.values()))
        self.lead.replay(stepped, list(self.values()), b"")

    def state(self):
        return {name: steps.state() for name, steps in self.items()}
