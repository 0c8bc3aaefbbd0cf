"""Values on a GPU stay in their executor, and reach others through the host's memory.

The tests marked ``gpu`` need a device. The others use a stand-in type, and so need none.
"""

import importlib
import shutil

import numpy as np
import pytest

from whimbrel import Client, LocalCluster


class StandIn:
    """Behaves as CuPy's arrays do: it describes a device's memory, and its pickle is a copy on the host."""

    def __init__(self, values, copies=0):
        self.values, self.copies = values, copies

    @property
    def __cuda_array_interface__(self):
        return {**self.values.__array_interface__, "version": 3}

    def __reduce__(self):
        return type(self), (self.values, self.copies + 1)


class FrameStandIn:
    """As cuDF's frames are: with no interface of an array, and with a serialisation of its own."""

    device_serialize = host_serialize = None
    __init__, __reduce__ = StandIn.__init__, StandIn.__reduce__


class HostTensor(StandIn):
    """As PyTorch's tensors and JAX's arrays are on the CPU."""

    @property
    def __cuda_array_interface__(self):
        raise AttributeError("it is not on a device")


def make(kind, length):
    return {"parts": [kind(np.arange(length))]}


def look(value):
    part = value["parts"][0]
    return type(part), part.copies, int(part.values.sum())


@pytest.mark.parametrize("length", [0, 1_000_000])
@pytest.mark.parametrize("kind", [StandIn, FrameStandIn])
def test_a_value_on_a_device_is_copied_only_for_another_process(client, kind, length):
    here, there = client.scheduler_info()["workers"]
    total = length * (length - 1) // 2
    value = client.submit(make, kind, length, workers=[here], pure=False)
    passed_on = client.submit(lambda same: same, value, workers=[here])
    for future in (value, passed_on):
        assert client.submit(look, future, workers=[here], pure=False).result() == (kind, 0, total)
    assert client.submit(look, value, workers=[there], pure=False).result() == (kind, 1, total)
    assert look(value.result()) == (kind, 1, total)


def test_a_tensor_on_the_host_is_stored_like_any_value(client):
    here, _ = client.scheduler_info()["workers"]
    value = client.submit(make, HostTensor, 3, workers=[here])
    assert client.submit(look, value, workers=[here]).result() == (HostTensor, 1, 3)


def test_a_task_that_is_given_a_gpu_keeps_its_value_for_the_next():
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(resources={"GPU": 1}, **options) as cluster, Client(cluster) as client:
        value = client.submit(make, StandIn, 4, resources={"GPU": 1})
        assert client.submit(look, value, resources={"GPU": 1}).result() == (StandIn, 0, 6)
        assert look(value.result()) == (StandIn, 1, 6)


def library(name):
    return importlib.import_module(name)


# The library, how to put an array on the device, and how to bring that back.
REAL = {
    "cupy": ("cupy", lambda a: library("cupy").asarray(a), lambda x: x.get()),
    "numba": ("numba.cuda", lambda a: library("numba.cuda").to_device(a), lambda x: x.copy_to_host()),
    "torch": ("torch", lambda a: library("torch").from_numpy(a).cuda(), lambda x: x.cpu().numpy()),
    "cudf-series": ("cudf", lambda a: library("cudf").Series(a), lambda x: x.to_numpy()),
    "cudf-frame": ("cudf", lambda a: library("cudf").DataFrame({"a": a}), lambda x: x["a"].to_numpy()),
}


def make_real(name, length):
    value = REAL[name][1](np.arange(length))
    return value, id(value), type(value).__name__


def look_at_real(name, made):
    value, identity, kind = made
    assert type(value).__name__ == kind
    assert getattr(value, "is_cuda", True)
    return id(value) == identity, REAL[name][2](value)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 1_000_000])
@pytest.mark.parametrize("name", REAL)
def test_a_real_value_stays_on_its_device_and_arrives_as_the_same_type(request, name, length):
    if not shutil.which("nvidia-smi"):
        pytest.skip(f"needs a GPU for {name}")
    pytest.importorskip(REAL[name][0])
    client = request.getfixturevalue("client")
    here, there = client.scheduler_info()["workers"]
    made = client.submit(make_real, name, length, workers=[here])
    is_same, values = client.submit(look_at_real, name, made, workers=[here], pure=False).result()
    assert is_same
    _, crossed = client.submit(look_at_real, name, made, workers=[there], pure=False).result()
    for array in (values, crossed, look_at_real(name, made.result())[1]):
        np.testing.assert_array_equal(array, np.arange(length))
