"""`stepwire import` reads back, to the bit, what `stepwire export` wrote."""

import json
import shutil

import numpy as np
import pytest

from tests.stored import jobs

RECORDED = jobs.recorded("exports_1_d0a27aa")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(jobs.HERE / "exports_1_d0a27aa", tmp_path / "copy")


@pytest.mark.parametrize("file", RECORDED["files"].values())
def test_a_table(stepwire, copy, file):
    stepwire("import", "items", copy / file)
    assert jobs.rows_of(stepwire.client.table("items")) == RECORDED["rows"]["items"]


def test_a_whole_model(stepwire, copy):
    listed = json.loads((copy / "all/tables.json").read_text())
    for name, rows in RECORDED["rows"].items():
        stepwire("import", name, copy / "all" / listed[name]["file"])
        assert jobs.rows_of(stepwire.client.table(name)) == rows
    assert np.load(copy / "all" / listed["tower"]["file"]).tolist() == RECORDED["tower"]
