"""A small table stays out of huge pages, even where the system gives them to every mapping."""

import re
from pathlib import Path

import numpy as np

from tests.support.sites import Site, unavailable


def test_only_what_lies_beyond_a_tables_first_pages_may_be_huge():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        unavailable("this kernel has no transparent huge pages")
    with Site("shm") as site:
        for number in range(20):
            site.client.table(f"t{number}", 4).assign([1], np.ones((1, 4)))
        smaps = Path(f"/proc/{site.server.pid}/smaps").read_text()
    pattern = r"^Size: +(\d+) kB.*?^Rss: +(\d+) kB.*?^VmFlags:([^\n]*)"
    areas = [(int(a), int(b), c.split()) for a, b, c in re.findall(pattern, smaps, re.M | re.S)]
    # Each table has a slab of rows and one for its index. `nh` overrides the setting `always`.
    starts = [(size, rss) for size, rss, flags in areas if "nh" in flags and size == 2048]
    rests = [rss for size, rss, flags in areas if "hg" in flags and size == 14 * 1024]
    assert len(starts) == len(rests) == 40
    assert all(0 < rss <= 64 for _, rss in starts)
    assert not any(rests)
