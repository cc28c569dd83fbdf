"""Replays what the fuzzer has kept. Under `make sanitize` this meets the sanitizers too."""

import tracemalloc

import pytest

from tests.fuzz import corpus, targets

FINDINGS = [(name, path) for name in targets.NAMES for path in corpus.findings(name)]


@pytest.mark.parametrize("name", targets.NAMES)
def test_every_seed_gets_through_its_parser(name, tmp_path):
    target = targets.load(name)
    assert {targets.run(target, seed) for seed in target.seeds(tmp_path)} == {True}


@pytest.mark.parametrize("name", targets.NAMES)
def test_the_corpus_is_accepted_or_clearly_refused(name):
    target = targets.load(name)
    assert {targets.run(target, data) for data in corpus.corpus(name).values()} == {True, False}


@pytest.mark.parametrize(
    ("name", "path"), FINDINGS, ids=[f"{name}-{path.name}" for name, path in FINDINGS]
)
def test_a_finding_stays_mended(name, path):
    target = targets.load(name)
    tracemalloc.start()
    try:
        assert targets.run(target, path.read_bytes()) == path.name.startswith("valid-")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
