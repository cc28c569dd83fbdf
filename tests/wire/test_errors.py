"""Codes become exceptions, which cross process boundaries."""

import pickle
import threading

import pytest

import stepwire as sw
from stepwire.wire._codes import Code
from stepwire.wire._errors import error, status_of


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
def test_an_error_pickles_without_what_is_in_flight(code):
    failure = error(code, "it broke")
    failure.message += ", twice"
    failure.pending, failure.missing = threading.Lock(), [3]
    failure.add_note("in a worker")
    copy = pickle.loads(pickle.dumps(failure))
    assert type(copy) is type(failure)
    assert str(copy) == f"it broke, twice [{code.name.lower()}]"
    assert "it broke, twice" in repr(copy)
    assert status_of(copy) == code
    assert (copy.pending, copy.missing, copy.__notes__) == (None, [3], ["in a worker"])


def test_the_classes_that_callers_catch():
    assert isinstance(error(Code.TIMEOUT, ""), TimeoutError)
    assert isinstance(error(Code.UNREACHABLE, ""), sw.StepTimeout)
    assert isinstance(error(Code.FENCED, ""), sw.SessionFailed)
    assert type(error(Code.NOT_FINITE, "")) is sw.StepwireError


def test_a_code_from_a_newer_server():
    assert error(99, "new").code == "code_99"
