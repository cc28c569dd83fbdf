"""Simulated time, and the one source of chance."""

import heapq
import itertools
import random
from collections import Counter


class World:
    def __init__(self, seed):
        self.rng = random.Random(f"run {seed}")
        self.now = 0.0
        # The clients' pauses are in seconds, so a slow network makes their repairs collide.
        self.seconds_per_tick = self.rng.choice([0.001, 0.001, 0.01])
        self.trace = []
        self.seen = Counter()  # What the run has reached, so that a test can tell that it did.
        self._events, self._order = [], itertools.count()

    def note(self, *words):
        self.trace.append((self.now, *words))

    def chance(self, probability):
        return self.rng.random() < probability

    def seconds(self):
        return self.now * self.seconds_per_tick

    def soon(self, action, slowness=1):
        """Most delays are about a tick, and a few are long enough for several steps to pass."""
        self.after(self.rng.expovariate(1) * slowness * (40 if self.chance(0.02) else 1), action)

    def after(self, ticks, action):
        heapq.heappush(self._events, (self.now + ticks, next(self._order), action))

    def advance(self):
        """False if nothing is left to happen."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        return True
