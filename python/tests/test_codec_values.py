"""Values and arguments, as bytes and back."""

import collections
import contextlib
import dataclasses
import enum
import random
import struct
import threading

import numpy as np
import pandas as pd
import pytest

from whimbrel import _core

MESSAGE_PACK = 0
Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


def through(value):
    return _core.loads(_core.dumps(value))


def call_through(*args, **kwargs):
    data, constants = _core.dump_arguments(args, kwargs)
    return _core.load_arguments(data, [_core.loads(constant) for constant in constants])


DISTINCT = [
    *(None, True, False, 0, 1, -1, -33, 255, 2**31, -(2**63), 2**63, 2**64, -(2**200), Colour.RED),
    *(0.0, -0.0, 1.0, float("inf"), 1j, "", "1", "é\0", "\ud800", "x" * 70_000, b"", b"1", b"x" * 70_000),
    *(bytearray(b"1"), [], (), {}, set(), frozenset(), [1], (1,), {1}, frozenset({1}), [[1]], [(1,)]),
    *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {(1, (2,)): [3]}, collections.OrderedDict(a=1, b=2)),
    *((1, 2), Point(1, 2), slice(1, 2), range(3), list(range(400_000))),
]


@pytest.mark.parametrize("value", DISTINCT, ids=lambda value: ascii(value)[:30])
def test_a_value_arrives_with_its_exact_types(value):
    assert repr(through(value)) == repr(value)
    assert repr(call_through(value, named=value)) == repr(((value,), {"named": value}))


def test_different_arguments_never_give_equal_bytes():
    calls = [((value,), {}) for value in DISTINCT] + [((), {"a": value}) for value in DISTINCT]
    calls += [((), {}), ((1, 2), {}), ((), {"a": 1, "b": 2})]
    assert len({repr(_core.dump_arguments(*call)) for call in calls}) == len(calls)


def test_equal_arguments_give_equal_bytes_in_any_process(run_script):
    script = """
        from whimbrel import _core
        print(_core.dump_arguments([{"a", "b", "c", ("d", frozenset("efg"))}], {"k": [1.5, "a"]}))
    """
    assert len({run_script(script, env={"PYTHONHASHSEED": seed}).stdout for seed in "123"}) == 1


def test_plain_data_is_message_pack_that_rust_can_read():
    assert _core.dumps({"a": [1, None, b"x"]}) == b"\x00\x81\xa1a\x93\x01\xc0\xc4\x01x"
    assert _core.dumps(b"x" * 100_000)[0] == MESSAGE_PACK


def test_what_rust_writes_becomes_natural_values():
    assert _core.loads(b"\x00\x81\x92\x01\x02\x91\xca" + struct.pack(">f", 0.5)) == {(1, 2): [0.5]}


def test_arguments_of_a_rust_function_are_message_pack():
    @dataclasses.dataclass
    class Row:
        cells: object

    data, _ = _core.dump_arguments([(1, {2}), Row(np.arange(2)), np.float64(0.5), Colour.RED], native=True)
    assert data[0] == MESSAGE_PACK
    assert _core.load_arguments(data, []) == (([1, [2]], {"cells": [0, 1]}, 0.5, 1), None)
    _, (constant,) = _core.dump_arguments([tuple(range(50_000))], native=True)
    assert _core.loads(constant) == list(range(50_000))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [([[object()]], {}, "type object"), ([2**64], {}, "64 bits"), ([], {"k": 1}, "no keyword")],
)
def test_a_rust_function_refuses_what_it_could_not_read(args, kwargs, message):
    with pytest.raises((TypeError, OverflowError), match=message):
        _core.dump_arguments(args, kwargs, native=True)


def test_shared_and_cyclic_containers_keep_their_identity():
    row, cycle = [0], []
    cycle.append(cycle)
    first, second = through([row, row])
    assert first is second
    (arrived,), _ = call_through(cycle)
    assert arrived[0] is arrived


def test_a_large_argument_travels_apart():
    data, constants = _core.dump_arguments([1, np.zeros(10_000)])
    assert len(data) < 20
    assert len(constants) == 1


def read_only(array):
    array.flags.writeable = False
    return array


CUBE = np.arange(24_000.0).reshape(20, 30, 40)
ARRAYS = {
    "contiguous": CUBE,
    "fortran": CUBE.T,
    "permuted": CUBE.transpose(1, 0, 2),
    "strided": CUBE[::2, 1:, ::-3],
    "new axis": CUBE[:, None, ::2],
    "read-only": read_only(CUBE.copy()),
    "complex": np.array([[1j], [2]], "c8")[::-1][:1],
    "truths": np.array([True, False]),
    "scalar": np.array(3),
    "empty": np.empty((0, 3)),
    "dates": np.arange(6).astype("M8[ms]")[::2],
    "big-endian": np.arange(5, dtype=">i4"),
    "records": np.array([(1, "ab")] * 3, dtype=[("n", "i2"), ("s", "U2")]),
    "text": np.array(["a", "bc"]),
    "objects": np.array([{}, None]),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_equal_aligned_and_writable(name, nested):
    def load():
        return _core.loads(data)[1] if nested else _core.loads(data)

    array = ARRAYS[name]
    data = _core.dumps(["odd", array] if nested else array)
    arrived = load()
    np.testing.assert_array_equal(arrived, array, strict=True)
    assert arrived.flags.aligned
    assert len(data) < array.nbytes + 400
    arrived[...] = np.zeros((), array.dtype)
    np.testing.assert_array_equal(load(), array)


def test_a_broadcast_array_is_not_expanded_and_stays_read_only():
    array = np.broadcast_to(np.arange(10)[::2, None], (1000, 5, 100_000))
    data = _core.dumps(array)
    arrived = _core.loads(data)
    assert len(data) < 400
    assert arrived.shape == array.shape
    assert arrived[999, :, 777].tolist() == [0, 2, 4, 6, 8]
    assert not arrived.flags.writeable
    constant = through(np.broadcast_to(7, (10**6, 10**6)))
    assert (constant.shape, constant[-1, 5], constant.flags.writeable) == ((10**6, 10**6), 7, False)


def test_a_frame_arrives_writable():
    frame = pd.DataFrame({"x": np.arange(9000.0), "s": "a", "t": pd.Timestamp("2000")})
    arrived = through(frame)
    pd.testing.assert_frame_equal(arrived, frame)
    arrived.loc[0, "x"] = 7
    assert arrived.x[0] == 7


def test_what_will_not_pickle_names_the_cause():
    with pytest.raises(TypeError, match=r"Could not serialize an object of type list.*lock"):
        _core.dumps([threading.Lock()])


def test_what_will_not_load_names_the_cause():
    with pytest.raises(ModuleNotFoundError, match="absent_module") as caught:
        _core.loads(b"\x01cabsent_module\nthing\n.")
    assert "while loading" in caught.value.__notes__[0]


def test_damaged_bytes_raise_and_never_panic():
    rng = random.Random(0)
    plain = _core.dumps({"a": [(1, 2.5), {b"x"}, "é" * 40], 2**40: None})
    for _ in range(3000):
        damaged = bytearray(plain)
        damaged[rng.randrange(1, len(plain))] = rng.randrange(256)
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            _core.loads(bytes(damaged))
    for whole in (plain, _core.dumps(np.arange(9))):
        for length in range(len(whole)):
            with pytest.raises(ValueError, match="malformed"):
                _core.loads(whole[:length])
    with pytest.raises(ValueError, match="too deeply"):
        _core.loads(b"\x00" + b"\x91" * 1_000_000)


def test_plain_and_importable_values_import_neither_cloudpickle_nor_numpy(run_script):
    script = """
        import fractions, sys
        from whimbrel import _core
        _core.loads(_core.dumps([fractions.Fraction(1, 2), len]))
        _core.load_function(*_core.dump_function(fractions.Fraction))
        print({"cloudpickle", "numpy"} & set(sys.modules))
    """
    assert run_script(script).stdout == "set()\n"
