"""Clients come, go and are killed. The server must stay flat, and a job end with the right bits.

After each round every client is killed, and the server's descriptors and segments must return to
what they were. Its memory is then noted, and the last third of the rounds is compared with the
third before. The first third is for its pools to fill.
"""

import argparse
import contextlib
import operator
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import stepwire as sw
from tests.hardening.job import Job, Victim
from tests.hardening.usage import holdings, status
from tests.hardening.visitors import visit_for_ever
from tests.support.sites import PATIENCE, fresh_url, processes

VISITORS = 3
SECONDS_BETWEEN_KILLS = 0.5
SERVE = [sys.executable, "-m", "tests.hardening.weighed_server", "serve"]


class Memory(NamedTuple):
    allocated: int
    resident: int


# On a slow machine the lists that a server remembers are still filling, by about 1 MiB a third.
# Resident memory also counts what malloc keeps of each thread's busiest moment, which settles late.
GROWTH_MAX = Memory(allocated=2 << 20, resident=4 << 20)


class Leak(AssertionError):
    pass


class Soak(contextlib.ExitStack):
    def start(self, likes, command=SERVE, patience=PATIENCE):
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        flags = [f"--listen={fresh_url(like)}" for like in likes]
        flags += [f"--data-dir={self.folder}/data", f"--limit=log_bytes={8 << 20}"]
        log = self.enter_context(open(f"{self.folder}/log", "w+"))  # noqa: SIM115
        self.callback(self._show_faults, log)
        self.server = subprocess.Popen(
            [*command, *flags],
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONMALLOC": "malloc"},
        )
        self.enter_context(self.server)
        self.callback(self.server.kill)
        self.urls = [self.server.stdout.readline().split()[-1].decode() for _ in likes]
        self.job = Job(self.enter_context(sw.connect(self.urls[0], PATIENCE)))
        self.idle, self.patience = holdings(self.server.pid), patience
        self.visitors, self.visits = {}, processes.RawArray("q", VISITORS)
        self.random, self.kills = random.Random(0), 0
        self.callback(self._kill_all)
        return self

    def run(self, seconds, rounds, growth_max=GROWTH_MAX):
        memory = []
        print("round   visits  kills    steps  descriptors  threads  allocated MiB  resident MiB")
        for number in range(1, rounds + 1):
            self._churn(seconds / rounds)
            self._settle()
            memory.append(now := self._weigh())
            print(
                f"{number:5} {sum(self.visits):8,} {self.kills:6,} {self.job.table.step:8,} "
                f"{holdings(self.server.pid).descriptors:12} "
                f"{status(self.server.pid, 'Threads'):8} "
                f"{now.allocated / 2**20:14.2f} {now.resident / 2**20:13.2f}",
                flush=True,
            )
        _, middle, last = (np.median(third, axis=0) for third in np.array_split(memory, 3))
        for kind, growth, most in zip(Memory._fields, last - middle, growth_max, strict=True):
            print(f"{kind} memory changed by {growth / 2**20:+.2f} MiB in the last third")
            if growth > most:
                raise Leak(f"the server's {kind} memory grew by {growth:,.0f} bytes")
        for rank in range(2):
            self._replace(VISITORS + rank)
        self.job.finish()
        print("the digest is right")

    def _weigh(self):
        self.server.send_signal(signal.SIGUSR1)
        return Memory(int(self.server.stdout.readline()), status(self.server.pid, "RssAnon"))

    def _churn(self, seconds):
        end, visits = time.monotonic() + seconds, sum(self.visits)
        for slot in range(VISITORS + 2):
            self._replace(slot)
        # However busy the machine is, every round has done something.
        while sum(self.visits) < visits + 10:
            for visitor in self.visitors.values():
                visitor.check()
            time.sleep(0.05)
        while time.monotonic() < end:
            self._replace(self.random.randrange(VISITORS + 2))
            self.kills += 1
            time.sleep(self.random.uniform(0, 2 * SECONDS_BETWEEN_KILLS))
        self.job.goes_on()

    def _replace(self, slot):
        if slot >= VISITORS:
            self.job.start(slot - VISITORS, self.random.choice(self.urls))
            return
        if slot in self.visitors:
            self.visitors.pop(slot).kill()
        seed = self.random.getrandbits(32)
        self.visitors[slot] = Victim(
            visit_for_ever, self.urls, slot, self.folder, seed, self.visits
        )

    def _kill_all(self):
        while self.visitors:
            self.visitors.popitem()[1].kill()
        self.job.stop()

    def _settle(self):
        self._kill_all()
        self.kills += VISITORS + 2
        deadline = time.monotonic() + self.patience
        while any(map(operator.gt, held := holdings(self.server.pid), self.idle)):
            if time.monotonic() > deadline:
                raise Leak(f"with its clients gone the server has {held}, and it had {self.idle}")
            time.sleep(0.02)

    @staticmethod
    def _show_faults(log):
        log.seek(0)
        text = log.read()
        assert "Traceback" not in text, f"the server met a fault:\n{text[-5000:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--urls", default="shm,tcp,grpc://127.0.0.1:0", help="to listen on")
    options = parser.parse_args()
    with Soak() as soak:
        soak.start(options.urls.split(",")).run(options.seconds, rounds=30)


if __name__ == "__main__":
    main()
