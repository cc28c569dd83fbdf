"""A follower of one shard, which is killed now and then, and checks every state that it shows."""

import itertools
from unittest import mock

import stepwire as sw
from stepwire.checkpoint._snapshot import Snapshot
from stepwire.client.rpc._cluster import Cluster
from stepwire.coordinator._steps import Workspace
from stepwire.server.following._follower import Subscription
from stepwire.server.following._replica import Replica
from stepwire.server.requests._change_feed import ChangeFeed
from stepwire.server.shard._shard import Shard
from stepwire.store._native import NativeStorage
from stepwire.wire._stats_messages import Stoppage
from tests.simulation.process import TIMEOUT_TICKS, Process
from tests.support.shares import rest_of


def weights_of(catalog):
    """Every table's clock and weights, read whole."""
    return {
        table.name: (
            table.steps.clock,
            {
                key: row.tobytes()
                for part in rest_of(Snapshot(table.store, True))
                for key, row in zip(part.keys.tolist(), part.values, strict=True)
            },
        )
        for table in catalog.tables
    }


def watching_feeds(shards):
    """Has each shard note what a follower must show, at the moment when its change set is cut."""

    def read(feed, tables, real=ChangeFeed._read):
        [shard] = (each for each in shards if each.catalog is feed.context.catalog)
        shard.states_at_sets.append(weights_of(shard.catalog))
        return real(feed, tables)

    return mock.patch.object(ChangeFeed, "_read", read)


class Follower:
    def __init__(self, job, shard):
        self.job, self.world, self.shard = job, job.world, shard
        self._start()

    def is_over(self):
        return all(rank.finished for rank in self.job.ranks)

    def may_be_killed(self):
        return self.world.chance(0.05)

    def check(self):
        """A job can add its own check of what the follower shows."""

    def _start(self):
        copy = Shard(NativeStorage(None), Workspace(1 << 20), is_copy=True)
        self.catalog, self.replica = copy.catalog, Replica(copy)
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
                if failure.code not in ("interrupted", "bad_request", "unreachable", "timeout"):
                    raise
                self.replica.stop(Stoppage(failure.code, failure.message))
                self.world.seen["follower lost its leader"] += 1

    def _follow(self, process, subscription):
        for count in itertools.count():
            is_over = self.is_over()
            # A request that comes late, on a replaced connection, cuts a set that nobody reads.
            self.shard.states_at_sets = []
            if subscription.take_changes(0):
                self.world.seen["follower kept its model"] += 1
            else:
                assert weights_of(self.catalog) in self.shard.states_at_sets
            self.check()
            self.world.seen["follower's delta"] += count > 0
            if is_over:
                self.world.seen["follower at rest"] += 1
                break
            if self.may_be_killed():
                self.world.seen["follower killed"] += 1
                self._start()
                break
            process.idle(20)
        process.die()
