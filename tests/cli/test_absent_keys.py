"""A table that is exported and imported reads as it did, also where it has no rows."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors

import stepwire as sw
from tests.support.exports import FORMATS

KEYS = np.arange(8)
every_format = pytest.mark.parametrize("kind", FORMATS)
with_a_sidecar = pytest.mark.parametrize("kind", ["paddle-text", "selected-rows"])


def trained(client, **settings):
    """Key 2's row is zeroed, key 4 awaits admission, and the others from 3 on were never seen."""
    lasso = sw.GroupAdagrad(lr=1.0, l21=0.5)
    table = client.table("items", 2, optimizer=lasso, admission=sw.MinCount(2), **settings)
    with table.session() as session:
        session.commit([0, 1, 2, 4], np.ones((4, 2)))
        session.commit([0, 1, 2], [[5, 5], [-5, 0], [0.01, 0.01]])
    assert (len(table), table.pull([0, 1, 2]).any(axis=1).tolist()) == (3, [True, True, False])
    return table


def reads(client, name):
    return client.table(name).pull(KEYS).tolist()


@every_format
@pytest.mark.parametrize(
    "initializer",
    [sw.Normal(seed=2**64 - 1), sw.Zeros()],
    ids=lambda each: type(each).__name__,
)
def test_a_copy_and_its_copy_read_as_the_first(stepwire, kind, initializer):
    client = stepwire.client
    want = trained(client, initializer=initializer).pull(KEYS).tolist()
    for source, target in (("items", "copy"), ("copy", "third"), ("third", "items")):
        stepwire("export", source, "file", "--format", kind)
        client.drop(source)
        stepwire("import", target, "file")
        assert reads(client, target) == want
    # Under its first name, it opens with the settings that its trainers have always given.
    assert len(client.table("items", 2, initializer=initializer)) == 3


@every_format
def test_every_table_of_a_model_reads_as_it_did(stepwire, kind):
    client = stepwire.client
    trained(client)
    client.table("empty", 3, initializer=sw.Uniform(1, 2))
    client.table("constant", 1, initializer=sw.Constant(2)).assign([1], [[0.0]])
    client.table("empty zeros", 4, initializer=sw.Zeros())
    stepwire("export", "--all", "model", "--format", kind)
    index = json.loads(Path("model/tables.json").read_text())
    assert len(index) == 4
    for name, entry in index.items():
        stepwire("import", f"new {name}", Path("model", entry["file"]))
        assert reads(client, f"new {name}") == reads(client, name)


def test_another_programs_file_gives_zeros_unless_settings_differ(stepwire):
    np.save("rows.npy", np.ones((2, 1)))
    assert "and Zeros()" in stepwire("import", "plain", "rows.npy")
    assert reads(stepwire.client, "plain") == [[1]] * 2 + [[0]] * 6
    settings = json.dumps({"initializer": {"type": "Constant", "value": 3}})
    stepwire("import", "set", "rows.npy", "--settings", settings)
    assert reads(stepwire.client, "set") == [[1]] * 2 + [[3]] * 6


def test_settings_replace_only_what_they_name_and_can_be_given_again(stepwire):
    trained(stepwire.client)
    stepwire("export", "items", "a.safetensors")
    for _ in range(2):
        said = stepwire("import", "copy", "a.safetensors", "--settings", '{"evict_after": 9}')
        assert "keeps" not in said
    assert reads(stepwire.client, "copy") == reads(stepwire.client, "items")
    zeros = '{"initializer": {"type": "Zeros"}}'
    stepwire("import", "zeros", "a.safetensors", "--settings", zeros)
    assert reads(stepwire.client, "zeros")[3:] == [[0, 0]] * 5
    assert "config_mismatch" in stepwire.fails(
        "import", "copy", "a.safetensors", "--settings", zeros
    )


def test_a_table_that_exists_gets_the_zeroed_rows_and_keeps_its_initializer(stepwire):
    want = trained(stepwire.client).pull([0, 1, 2]).tolist()
    stepwire.fill("old", [2, 3], [[9.0, 9.0]] * 2, initializer=sw.Constant(1))
    stepwire("export", "items", "a.safetensors")
    assert "keeps Constant(value=1.0)" in stepwire("import", "old", "a.safetensors")
    assert reads(stepwire.client, "old") == [*want, [9, 9]] + [[1, 1]] * 4


def test_zeroed_rows_are_left_out_only_where_they_still_read_as_zeros(stepwire):
    client, export = stepwire.client, ["export", "items", "a.txt", "--no-keep-zeros"]
    trained(client)
    assert "would not read as zeros" in stepwire.fails(*export)
    assert "would not read as zeros" in stepwire.fails("export", "--all", "m", "--no-keep-zeros")
    assert os.listdir() == []
    client.drop("items")
    trained(client, initializer=sw.Zeros())
    assert "exported 3 rows" in stepwire("export", "items", "a.txt", "--keep-zeros")
    assert "leaving out 1 zeroed row" in stepwire(*export)
    assert "imported 2 rows" in stepwire("import", "copy", "a.txt")
    assert reads(client, "copy") == reads(client, "items")


def test_rows_are_not_exported_with_an_initializer_that_has_been_altered(stepwire, monkeypatch):
    table, batches = trained(stepwire.client), sw.Table.batches

    def altered_first(listed):
        table.alter(initializer=sw.Zeros())
        return batches(listed)

    monkeypatch.setattr(sw.Table, "batches", altered_first)
    assert "another initializer meanwhile" in stepwire.fails("export", "items", "a.txt")
    assert os.listdir() == []
    # That alter is also what the refusal of --no-keep-zeros advises.
    assert "leaving out 1 zeroed row" in stepwire("export", "items", "a.txt", "--no-keep-zeros")


def test_the_initializer_is_stated_as_the_manual_says(stepwire):
    trained(stepwire.client, initializer=sw.Normal(0.001, seed=7))
    stepwire("export", "items", "a.safetensors")
    stepwire("export", "items", "a.txt")
    want = {"type": "Normal", "std": 0.001, "seed": [7, "items"]}
    with safetensors.safe_open("a.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["initializer"]) == want
    assert json.loads(Path("a.txt.stepwire.json").read_text())["initializer"] == want


@with_a_sidecar
def test_a_sidecar_serves_only_the_file_that_it_was_written_with(stepwire, kind):
    stepwire.fill("ones", [0], [[5.0]], initializer=sw.Constant(1))
    stepwire.fill("same", [0], [[5.0]], initializer=sw.Zeros())
    stepwire.fill("other", [0], [[6.0]], initializer=sw.Zeros())
    for name in ("ones", "other"):
        stepwire("export", name, name, "--format", kind)
    os.symlink("ones", "link")
    stepwire("import", "linked", "link")
    assert reads(stepwire.client, "linked") == reads(stepwire.client, "ones")

    os.replace("other", "ones")
    status, _, warned = stepwire.run(["import", "replaced", "ones"])
    assert (status, "ones.stepwire.json beside it is not used" in warned) == (0, True)
    assert reads(stepwire.client, "replaced") == reads(stepwire.client, "other")

    stepwire("export", "same", "ones", "--format", kind)
    assert sorted(os.listdir()) == ["link", "ones"]


@with_a_sidecar
def test_a_damaged_sidecar_is_refused(stepwire, kind):
    trained(stepwire.client)
    stepwire("export", "items", "file", "--format", kind)
    whole = (sidecar := Path("file.stepwire.json")).read_bytes()
    for damaged in (b"", whole[:-9], whole.replace(b"0.01", b"-1"), b"\xff" + whole):
        sidecar.write_bytes(damaged)
        assert "file.stepwire.json beside it is damaged" in stepwire.fails("import", "new", "file")


@with_a_sidecar
def test_a_sidecar_that_an_editor_saved_reads_the_same(stepwire, kind):
    trained(stepwire.client)
    stepwire("export", "items", "file", "--format", kind)
    stated = json.loads((sidecar := Path("file.stepwire.json")).read_bytes())
    sidecar.write_text(json.dumps(stated, indent=2), encoding="utf-8-sig", newline="\r\n")
    stepwire("import", "new", "file")
    assert reads(stepwire.client, "new") == reads(stepwire.client, "items")


def test_parts_give_their_initializer_only_if_they_agree(stepwire):
    os.mkdir("parts")
    for key, (value, absent) in enumerate([(1, 1), (1, 1), (2, 0)]):
        stepwire.fill(f"t{key}", [key], [[5.0]], initializer=sw.Constant(value))
        stepwire("export", f"t{key}", f"parts/part-{key}.txt")
        stepwire("import", f"joined{key}", "parts")
        assert reads(stepwire.client, f"joined{key}") == [[5]] * (key + 1) + [[absent]] * (7 - key)


@pytest.mark.parametrize("seed", [(1,), (1, 2), ("a", "b"), (-1, "a"), (1, ""), (1, "a", "b"), "a"])
def test_a_seed_is_a_number_or_a_number_and_a_name(seed):
    with pytest.raises((TypeError, ValueError), match="seed"):
        sw.Normal(seed=seed)
