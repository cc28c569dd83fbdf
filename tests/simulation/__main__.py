"""Runs seeds of the simulation. One seed prints its trace."""

import argparse
import logging
from collections import Counter

from tests.simulation.job import Job
from tests.simulation.life import Life

parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, nargs="?", default=1, help="how many (default: 1)")
parser.add_argument("--life", action="store_true", help="run loads, alters and lost servers")
options = parser.parse_args()
logging.getLogger("stepwire").setLevel(logging.ERROR)  # Each torn record is a warning.

seen = Counter()
for seed in range(options.first, options.first + options.count):
    job = (Life if options.life else Job)(seed)
    try:
        seen += job.run().seen
    finally:
        for time, *words in job.world.trace if options.count == 1 else ():
            print(f"{time:9.3f}", *words)
for what, count in sorted(seen.items()):
    print(f"{count:9,} {what}")
