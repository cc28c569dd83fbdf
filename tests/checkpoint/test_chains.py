"""What a delta reads of a long chain, and what it still refuses."""

import shutil

import numpy as np
import pytest

from stepwire.checkpoint import _chain, _manifest
from stepwire.checkpoint._checkpoint import Checkpoint
from tests.checkpoint.support import files
from tests.support.sites import raises

LENGTH = 12


class Chain:
    """Checkpoint n is a delta of checkpoint n - 1."""

    def __init__(self, client, home):
        self.client, self.home, self.last = client, home, -1
        self.table = client.table("items", 1)
        self.table.assign(np.arange(1000), np.zeros((1000, 1)))

    def __getitem__(self, number):
        return self.home / str(number)

    def extend(self, count=1):
        for number in range(self.last + 1, self.last + 1 + count):
            self.table.assign([number % 5, 100 + number], [[number]] * 2)
            self.table.delete([99 + number - number % 3])
            self.client.save(self[number], base=self[self.last] if number else None)
            self.last = number


@pytest.fixture
def chain(servers, tmp_path):
    (made := Chain(servers.client(), tmp_path)).extend(LENGTH)
    return made


@pytest.fixture
def manifests_read(monkeypatch):
    read, directories = _manifest.read, []
    monkeypatch.setattr(_manifest, "read", lambda path: (directories.append(path), read(path))[1])

    def count(action, *arguments, **options):
        directories.clear()
        action(*arguments, **options)
        return len(directories)

    return count


def test_a_delta_reads_no_more_manifests_as_its_chain_grows(servers, chain, manifests_read):
    client, most = chain.client, 3
    for number in range(4):
        client.table(f"new {number}", 1)  # It is saved whole, which needs no chain either.
        assert manifests_read(chain.extend) <= most < LENGTH
    # The targets hold another chain's checkpoints, and then a later one of this chain.
    client.save(chain["other"])
    for target in ("other", "other"):
        assert manifests_read(client.save, chain[target], base=chain[chain.last]) <= most
    assert manifests_read(Checkpoint, chain["other"]) == chain.last + 2
    (fresh := servers.client(2)).load(chain["other"])
    assert fresh.table("items").digest() == chain.table.digest()
    # Servers that have only loaded the chain compare their rows with all of it.
    fresh.table("items").assign([0], [[-1.0]])
    fresh.save(chain["compared"], base=chain["other"])
    assert (
        sum(file.entry.rows for file in Checkpoint(chain["compared"]).tables["items"].layers[-1])
        == 1
    )


def test_a_long_chain_gives_each_row_once_as_it_is_last(chain):
    def rows(batches):
        return sorted(
            pair for keys, values in batches for pair in zip(keys, values[:, 0], strict=True)
        )

    parts = Checkpoint(chain[chain.last]).tables["items"].parts()
    assert rows((part.keys, part.values) for part in parts) == rows(chain.table.batches())


def test_no_link_can_be_replaced_but_a_branch_can(chain):
    save, last = chain.client.save, chain[chain.last]
    before = [files(chain[number]) for number in range(LENGTH)]
    for number in range(LENGTH):
        with pytest.raises(ValueError, match="needs as a base"):
            save(chain[number], base=last)
    assert [files(chain[number]) for number in range(LENGTH)] == before
    save(chain["branch"], base=chain[3])
    save(chain["branch"], base=last)
    assert len(Checkpoint(chain["branch"]).layers) == LENGTH + 1


@pytest.mark.parametrize("is_saved_over", [False, True])
@pytest.mark.parametrize("lost", [0, 2, LENGTH - 2])
def test_a_gap_ends_the_chain_at_once(chain, lost, is_saved_over):
    shutil.rmtree(chain[lost])
    if is_saved_over:
        chain.client.save(chain[lost])
    with raises("bad_checkpoint", "cannot follow" if is_saved_over else "is missing"):
        chain.extend()


def test_another_process_reads_the_chain_once(chain, manifests_read):
    _chain._chains.clear()
    assert manifests_read(chain.extend) > LENGTH > manifests_read(chain.extend)


def test_a_base_that_was_copied_without_its_chain_is_refused(chain, tmp_path):
    chain.client.save(chain["next"], base=chain[chain.last])
    for name in (chain.last, "next"):
        shutil.copytree(chain[name], copy := tmp_path / "elsewhere" / str(name))
        with raises("bad_checkpoint", "is missing"):
            chain.client.save(chain["other"], base=copy)
