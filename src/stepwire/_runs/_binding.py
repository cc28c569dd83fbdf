"""A model's hold on one table or dense parameter, which outlasts the table's loss and return."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stepwire._runs._claims import UNFINISHED, Claim, Run, Standing
from stepwire._runs._versions import is_followed
from stepwire.client._client import Client, Dense, Table
from stepwire.client._dense_layout import DenseLayout
from stepwire.client.checkpoints._altering import find_table
from stepwire.client.rpc._remote_table import RemoteTable
from stepwire.store._settings import Initializer, TableSettings
from stepwire.wire import _checks
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

Handle = TypeVar("Handle", Table, Dense)
BROKEN = ("state_lost", "half_loaded", "half_dropped")


def remote_of(handle: Table | Dense) -> RemoteTable:
    return (handle._table if isinstance(handle, Dense) else handle)._remote


class Binding(Generic[Handle]):
    """Copies of a model share their bindings.

    A table that is broken, or has other settings, is opened only when it is used, since a restore
    may come first and mend it.
    """

    def __init__(
        self, client: Client, name: str, wanted: TableSettings, keeps_initializer: bool = False
    ) -> None:
        self.client, self.name, self._wanted = client, name, wanted
        self._keeps_initializer = keeps_initializer
        self.run = Run("", 0, 1, False)
        self.has_run = self.has_trained = False
        self.is_imported = False
        """The run has found rows that no launch has uploaded, and has not trained since."""
        self.before_training: Callable[[], None] | None = None
        self.start_afresh: Callable[[], None] | None = None
        """Makes the table anew from the model's weights. It is kept until the table is open."""
        self._seen, self._is_entitled, self._is_rejoined = "", False, False

    @classmethod
    def of(cls, handle: Handle) -> Self:
        binding = cls(handle.client, handle.name, remote_of(handle).settings)
        binding.table = handle
        return binding

    @classmethod
    def to_table(
        cls, client: Client, name: str, given: dict[str, Any], initializer: Initializer | None
    ) -> "Binding[Table]":
        """`initializer` is for a new table. One that exists keeps its own, unless `given` one."""
        _checks.label("the table's name", name)
        fields: dict[str, Any] = {
            key: value
            for key, value in ({"initializer": initializer} | given).items()
            if value is not None
        }
        return Binding(client, name, TableSettings(**fields), "initializer" not in given)

    @cached_property
    def table(self) -> Handle:
        try:
            remote = self.find()
        except StepwireError as failure:
            if failure.code in BROKEN:
                failure.message += ". Checkpoints.restore() brings it back"
            raise
        if (claim := Standing.of(remote).claim) and claim.upload == UNFINISHED:
            raise error(Code.TABLE_IN_USE, f"table {self.name!r} is being uploaded; start again")
        self.open(remote)
        return self.table

    @property
    def is_open(self) -> bool:
        return "table" in vars(self)

    @property
    def settings(self) -> TableSettings:
        return remote_of(self.table).settings if self.is_open else self._wanted

    def wanted_of(self, stored: TableSettings) -> TableSettings:
        """The settings that a table which has these should have."""
        if self._keeps_initializer:
            return replace(self.settings, initializer=stored.initializer)
        return self.settings

    def find(self, settings: TableSettings | None = None) -> RemoteTable:
        cluster = self.client._cluster
        return find_table(cluster, self.name, settings, cluster.deadline(), awaits_swap=False)

    def open(self, remote: RemoteTable) -> None:
        wanted = self.wanted_of(remote.settings)
        if differences := remote.settings.differences(wanted):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {self.name!r} exists with {'; '.join(differences)}. Give distribute() the "
                "optimizer and table_options that the table has, or another prefix. To change the "
                "table, call Checkpoints.restore(strict=False) or client.table(name).alter() first",
            )
        remote.settings = wanted
        self.client._known_tables.note(remote)
        if wanted.shape is None:
            vars(self)["table"] = Table(remote, self.client)
        else:
            vars(self)["table"] = Dense(remote, DenseLayout(wanted.shape, wanted.dim), self.client)
        self.start_afresh = None

    def standing(self) -> Standing:
        return Standing.of(remote_of(self.table))

    def join(self, run: Run, standing: Standing | None, is_entitled: bool) -> None:
        """Notes how the run has found the table, so that a later claim by another shows."""
        self.run, self.has_run = run, True
        self._seen, self._is_entitled = standing.note if standing else "", is_entitled
        if standing and not is_entitled and standing.is_claimed_by(run):
            # A rank of a nameless run knows its own only by a session that still awaits it.
            self._is_entitled = bool(run.id) or run.rank in standing.unopened_ranks
            self._is_rejoined = not run.is_drawn

    def adopt(self) -> None:
        """Lets the run go on with the table as it is now."""
        self._seen, self._is_entitled, self._is_rejoined = self.standing().note, True, False

    def reopen(self) -> None:
        """Finds the table again, which a restore may have brought back under other ids."""
        remote = self.find()
        if self.is_open and remote.ids == (own := remote_of(self.table)).ids:
            own.update(remote)
        else:
            self.open(remote)

    def is_ours(self, standing: Standing) -> bool:
        if standing.is_loaded and (standing.author == "asker" or self.run.rank):
            return True  # Other ranks leave it to rank 0 to say whose load that was.
        if standing.note in (self._seen, ""):
            return self._is_entitled
        return standing.is_claimed_by(self.run)

    def check_is_ours(self, verb: str, has_local_state: bool = False) -> Standing:
        """A restart under the same job has lost any state that its ranks keep for themselves."""
        standing = self.standing()
        has_lost_state = has_local_state and self._is_rejoined and standing.note == self._seen
        if has_lost_state or not self.is_ours(standing):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {self.name!r} is at step {standing.step} of another run, so this one "
                f"cannot {verb} it; to go on with that run, call Checkpoints.restore() or give "
                "resume=True, and to start afresh, give another prefix or client.drop() each table",
            )
        return standing

    def claim(self, standing: Standing) -> None:
        """The rank has opened a session, after check_is_ours() gave `standing`."""
        if self.before_training is not None:
            self.before_training()
        self._seen, self.has_trained, self.is_imported = standing.note, True, False
        if standing.is_loaded and self.run.rank and standing.author != "asker":
            return
        # Rank 0 renews a claim that a restart has found, so that it shows as running again.
        is_orphaned = self.run.rank == 0 and standing.author == "gone"
        if is_orphaned or not standing.is_claimed_by(self.run) or not self.run.id:
            earlier = standing.claim or Claim("")
            claim = Claim(self.run.id, earlier.upload, earlier.made_it)
            self._seen = claim.write(remote_of(self.table))
        self._is_entitled, self._is_rejoined = True, False

    def is_in_another_run(self, standing: Standing) -> bool:
        """Whether another run that has trained the table is still connected."""
        claim = standing.claim
        if claim is None or not standing.step or (self.run.id and standing.is_claimed_by(self.run)):
            return False
        return standing.author == "connected"

    def write(self, keys: NDArray[np.int64] | None, values: NDArray[np.float32]) -> None:
        """Sets rows, or a whole dense parameter, as an edit of a weight would: slots stay."""
        if is_followed(self.table):
            advice = "take its parameters out of the state, and load the rest with strict=False"
            raise error(Code.READ_ONLY, f"table {self.name!r} is on a follower; {advice}")
        standing = self.check_is_ours("change")
        is_taken = standing.has_connected_rank and not standing.is_claimed_by(self.run)
        if is_taken or self.is_in_another_run(standing):
            raise error(
                Code.TABLE_IN_USE,
                f"another run is training table {self.name!r}, so no row was changed; stop that "
                "run, or load the state into a plain model",
            )
        table, claim = self.table, standing.claim
        is_upload = claim is not None and claim.upload == table.version
        if isinstance(table, Dense):
            layout = table._layout
            table._table.assign(layout.keys, layout.cut("values", values), slots="keep")
        else:
            table.assign(np.asarray(keys), values, slots="keep")
        if claim and is_upload and standing.is_claimed_by(self.run):  # It is still no import.
            self._seen = replace(claim, upload=table.version).write(remote_of(table))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the model cannot be pickled, because {self.name!r} is on the servers; save its "
            "state_dict(), or the plain copy that to_torch() gives"
        )
