"""An exception arrives with its type, its chain and its traceback, or as near to that as can be."""

import json
import subprocess
import threading
import traceback

import numpy as np
import pytest

from whimbrel import _core


class OwnSignatureError(Exception):
    def __init__(self, row, *, column):
        super().__init__(f"bad cell at {row}, {column}")
        self.row = row


class WillNotLoadError(KeyError):
    def __reduce__(self):
        return int, ("not a number",)


class WillNotPickleError(ValueError):
    def __reduce__(self):
        raise RuntimeError("never")


class WillNotPrintError(Exception):
    def __str__(self):
        raise RuntimeError("never")


@pytest.fixture
def through():
    return lambda error: _core.load_exception(*_core.dump_exception(error))


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        SystemExit(3),
        StopIteration(1),
        FileNotFoundError(2, "No such file", "name"),
        ModuleNotFoundError("absent", name="m"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("f.py", 1, 2, "x y")),
        ValueError("\ud800"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(returncode=2, cmd="ls"),
        np.exceptions.AxisError(3, 2),
        OwnSignatureError(1, column=2),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_message_and_attributes(error, through):
    arrived = through(raised(error))
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))
    for field in ("code", "value", "errno", "filename", "name"):
        assert getattr(arrived, field, None) == getattr(error, field, None)


def test_the_chain_notes_and_traceback_arrive(through):
    error = raised(ValueError("outer"), cause=raised(KeyError("inner")))
    error.add_note("a note")
    error.__cause__.__context__ = error
    arrived = through(error)
    assert arrived.__notes__ == ["a note"]
    assert type(arrived.__cause__) is KeyError
    for link in (arrived, arrived.__cause__):
        assert traceback.extract_tb(link.__traceback__)[-1].line == "raise error from cause"
    assert "^" not in "".join(traceback.format_exception(arrived))


def test_pickling_is_left_as_it_was_for_the_rest_of_the_process(run_script):
    run_script("""
        import copyreg, types
        from whimbrel import _core
        try:
            1 / 0
        except ZeroDivisionError as error:
            assert _core.load_exception(*_core.dump_exception(error)).__traceback__
        assert not {types.TracebackType, ZeroDivisionError} & set(copyreg.dispatch_table)
    """)


def test_the_members_of_a_group_keep_their_tracebacks(through):
    arrived = through(raised(ExceptionGroup("both", [raised(KeyError()), OwnSignatureError(1, column=2)])))
    assert [type(member) for member in arrived.exceptions] == [KeyError, OwnSignatureError]
    assert traceback.extract_tb(arrived.exceptions[0].__traceback__)[-1].name == "raised"


def test_an_attribute_that_will_not_pickle_costs_only_itself(through):
    arrived = through(OwnSignatureError(threading.Lock(), column=2))
    assert type(arrived) is OwnSignatureError
    assert "lock" in arrived.row


@pytest.mark.parametrize(
    ("error", "why"), [(WillNotLoadError("k"), "not a number"), (WillNotPickleError("v"), "not be pickled")]
)
def test_one_that_cannot_travel_still_names_its_type_and_message(error, why, through):
    arrived = through(raised(error, cause=OSError("the cause")))
    assert (type(arrived).__name__, str(arrived)) == (type(error).__name__, str(error))
    assert isinstance(arrived, type(error).__base__)
    assert why in arrived.__notes__[-1]
    assert type(arrived.__cause__) is OSError


def test_one_that_cannot_be_printed_arrives(through):
    assert type(through(WillNotPrintError())) is WillNotPrintError


def test_a_very_deep_traceback_and_chain_arrive_shortened(through):
    def forever():
        forever()

    with pytest.raises(RecursionError) as caught:
        forever()
    assert traceback.extract_tb(through(caught.value).__traceback__)[-1].name == "forever"
    error = None
    for _ in range(5000):
        error = raised(ValueError("link"), cause=error)
    assert type(through(error).__cause__) is ValueError


def test_a_failure_with_no_exception_becomes_a_runtime_error():
    error = _core.load_exception("the task panicked", "at src/main.rs:3", b"")
    assert (type(error), str(error), error.__notes__) == (
        RuntimeError,
        "the task panicked",
        ["at src/main.rs:3"],
    )
