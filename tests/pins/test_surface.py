"""The public surface is what surface.txt says, and nothing else looks public."""

import difflib
import importlib
import pickle
import pkgutil

import numpy as np
import pytest

import stepwire as sw
from stepwire.coordinator import Coordinator
from stepwire.wire import Header
from tests.pins import surface

MODES = [sw.Sync(), sw.Async(), sw.HalfAsync(1), sw.Geo()]


def visible(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def assert_has_the_members_of(path, thing, beside=None):
    pinned = {name for name in surface.members(surface.exports()[path]) if name[0] != "_"}
    assert visible(thing) - visible(beside) == pinned - visible(beside), path


def test_the_surface_is_as_pinned():
    pinned, found = surface.PINNED.read_text().splitlines(), surface.describe().splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, found, "pinned", "found", lineterm=""))
    assert not changes, "if it is an addition, run `make pins`"


@pytest.mark.parametrize(
    "name", ["", ".client", ".coordinator", ".server", ".store", ".testing", ".transports", ".wire"]
)
def test_a_package_shows_only_its_exports_and_packages(name):
    module = importlib.import_module(f"stepwire{name}")
    others = {each for each in visible(module) if not isinstance(getattr(module, each), type(sw))}
    assert others == set(getattr(module, "__all__", ()))


def test_every_export_has_a_docstring():
    for path, each in surface.exports().items():
        # A compiled module's are not in its stub.
        assert each.has_docstring or pkgutil.resolve_name(path).__doc__, path


def test_objects_have_the_pinned_members_and_no_others():
    with sw.Server("tcp://127.0.0.1:0") as server, sw.connect(server.urls) as client:
        dense = client.dense("layer", np.zeros(3))
        with dense.session() as session:
            for thing in (server, client, client.table("items", 1), dense, session, *MODES):
                assert_has_the_members_of(f"stepwire.{type(thing).__name__}", thing)
    assert_has_the_members_of("stepwire.coordinator.Coordinator", Coordinator(print))
    assert_has_the_members_of("stepwire.wire.Header", Header(session=1, dim=1))


@pytest.mark.parametrize("mode", MODES, ids=repr)
def test_every_mode_has_the_pinned_members_and_no_others(client, mode):
    with client.table("items", 1).session(mode=mode) as session:
        assert_has_the_members_of("stepwire.Session", session)
        assert_has_the_members_of("stepwire.PendingStep", session.submit([1], [[1.0]]))
        assert_has_the_members_of("stepwire.PendingPull", session.prefetch([1]))


@pytest.mark.parametrize("kind", [sw.StepwireError, sw.StepTimeout, sw.SessionFailed])
def test_a_pickled_error_names_no_private_module(kind):
    assert b"_errors" not in pickle.dumps(kind("timeout", "too late"))
