"""Joins the ranks of a gang into a training framework's own group.

Each module here has ``start(spec, comm)``, which returns the function that leaves the group again.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from whimbrel._core import RankSpec
    from whimbrel._gang.communicator import Communicator


class _Framework(NamedTuple):
    module: str
    needs: str
    package: str
    works_in_star: bool = False


_FRAMEWORKS = {
    "xgboost": _Framework("xgboost", "xgboost", "xgboost"),
    "xgboost-federated": _Framework("federated", "xgboost", "xgboost==3.2.0", works_in_star=True),
    "jax": _Framework("jax", "jax", "jax"),
    "torch": _Framework("torch", "torch", "torch"),
}

_PROCESS = os.urandom(16)


def check_framework(framework: str | None, topology: str) -> None:
    """Raises for what can be known to be wrong before the gang is submitted."""
    if framework is None:
        return
    if not isinstance(framework, str) or framework not in _FRAMEWORKS:
        known = ", ".join(map(repr, _FRAMEWORKS))
        raise ValueError(f"there is no framework {framework!r}; use one of {known}")
    if topology == "star" and not _FRAMEWORKS[framework].works_in_star:
        raise ValueError(
            f"the ranks of framework={framework!r} connect to each other, which topology='star' forbids\n"
            "hint: use topology='mesh', or framework='xgboost-federated'"
        )


def start(spec: RankSpec, comm: Communicator) -> Callable[[], None]:
    """No rank starts anything until all have found the framework."""
    if spec.framework is None:
        return lambda: None
    check_framework(spec.framework, spec.topology)
    framework = _FRAMEWORKS[spec.framework]
    try:
        module = importlib.import_module(f"{__name__}.{framework.module}")
    except ModuleNotFoundError as error:
        if error.name != framework.needs:
            raise
        raise ModuleNotFoundError(
            f"framework={spec.framework!r} needs {framework.needs}, which is not installed on "
            f"{comm.processor_name}\nhint: pip install {framework.package} for every worker",
            name=framework.needs,
        ) from None
    if len(set(comm.allgather(_PROCESS))) < spec.size:
        raise RuntimeError(
            f"framework={spec.framework!r} needs a process for each rank\n"
            "hint: start the cluster without processes=False"
        )
    leave: Callable[[], None] = module.start(spec, comm)
    return leave
