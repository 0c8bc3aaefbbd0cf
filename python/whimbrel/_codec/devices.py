"""Values in a GPU's memory: how they are known, and how they go through the host's.

No GPU library is imported here unless one of its values is being loaded.
"""

from __future__ import annotations

from typing import Any


class OnDeviceError(Exception):
    """Ends the pickling of a result that is to stay in its executor."""


def is_on_device(obj: Any, cls: type) -> bool:
    # cuDF's frames, and its series of text, have no single array to describe.
    if hasattr(cls, "device_serialize") and hasattr(cls, "host_serialize"):
        return True
    if not hasattr(cls, "__cuda_array_interface__"):
        return False
    # PyTorch's and JAX's classes have the attribute, and refuse it for what is on the host. PyTorch also
    # refuses it for a tensor that needs gradients.
    try:
        return getattr(obj, "is_cuda", None) is True or bool(obj.__cuda_array_interface__)
    except Exception:
        return False


def reduce_through_host(obj: Any, cls: type) -> Any:
    """``NotImplemented`` where the library's own pickle does that well, as CuPy's and cuDF's do."""
    package = cls.__module__.partition(".")[0]
    if package == "numba" and cls.__name__ == "DeviceNDArray":
        return _to_numba, (obj.copy_to_host(),)
    # PyTorch's would copy the whole storage of a view, and ask for a device of the same number.
    if package == "torch" and cls.__name__ == "Tensor":
        return _to_torch, (obj.detach().cpu(), obj.requires_grad)
    return NotImplemented


def _to_numba(array: Any) -> Any:
    return __import__("numba.cuda", fromlist=["to_device"]).to_device(array)


def _to_torch(tensor: Any, requires_grad: bool) -> Any:
    return tensor.cuda().requires_grad_(requires_grad)
