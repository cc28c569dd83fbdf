"""A follower of one shard, which is killed now and then, and checks every state that it shows."""

import stepwire as sw
from stepwire.checkpoint._snapshot import Snapshot
from stepwire.client.rpc._cluster import Cluster
from stepwire.coordinator._steps import Workspace
from stepwire.server.following._follower import Subscription
from stepwire.server.following._replica import Replica
from stepwire.server.shard._catalog import Catalog
from stepwire.store._native import NativeStorage
from tests.simulation.process import TIMEOUT_TICKS, Process
from tests.support.shares import rest_of


def state_of(catalog):
    """Every table's clock and weights, read whole."""
    return {
        table.id: (
            table.steps.clock,
            {
                key: row.tobytes()
                for part in rest_of(Snapshot(table.store, True))
                for key, row in zip(part.keys.tolist(), part.values, strict=True)
            },
        )
        for table in catalog.tables
    }


class Follower:
    def __init__(self, job):
        self.job, self.world, self.shard = job, job.world, job.shards[-1]
        self._start()

    def _start(self):
        storage = NativeStorage(None)
        self.catalog = Catalog(Workspace(1 << 20), storage, 100)
        self.replica = Replica(self.catalog, storage)
        Process(self.job, "follower", self._run)

    def _run(self, process):
        seconds = TIMEOUT_TICKS * self.world.seconds_per_tick
        process.clusters.append(cluster := Cluster([str(self.shard.number)], None, seconds))
        while True:
            try:
                self._follow(process, Subscription(cluster, self.replica, lambda work: work()))
                return
            except sw.StepwireError as failure:
                if not process.alive:
                    return
                if failure.code not in ("interrupted", "bad_request"):
                    raise
                self.world.seen["follower lost its leader"] += 1

    def _follow(self, process, subscription):
        for count in range(60):
            is_over = all(rank.finished for rank in self.job.ranks)
            # A request that comes late, on a replaced connection, cuts a batch that nobody reads.
            self.shard.states_at_batches = []
            subscription.take_batch(0)
            assert state_of(self.catalog) in self.shard.states_at_batches
            self.world.seen["follower's delta"] += count > 0
            if is_over:
                self.world.seen["follower at rest"] += 1
                break
            if self.world.chance(0.05):
                self.world.seen["follower killed"] += 1
                self._start()
                break
            process.idle(20)
        process.die()
