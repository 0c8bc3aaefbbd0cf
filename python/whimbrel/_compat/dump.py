"""The contents of ``Client.dump_cluster_state``, and the writing of them."""

from __future__ import annotations

import contextlib
import gzip
import importlib
import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._client.queries import describe_worker

if TYPE_CHECKING:
    from whimbrel._core import _TaskInfo, _WorkerInfo

# The suffix of each format, and the package that has the module of its name.
FORMATS = {"msgpack": (".msgpack.gz", "msgpack"), "yaml": (".yaml", "pyyaml")}


def describe(
    identity: dict[str, Any], infos: list[_WorkerInfo], tasks: list[_TaskInfo], exclude: Collection[str]
) -> dict[str, Any]:
    """Plain data, with keys as text. No attribute is named in ``exclude``."""

    def without(attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in attributes.items() if name not in exclude}

    held: dict[str, dict[str, list[str]]] = {
        info["address"]: {"processing": [], "memory": []} for info in infos
    }
    described = {}
    for task in tasks:
        key, state = str(task["key"]), task["status"]
        for address in task["workers"]:
            held.get(address, {}).get(state, []).append(key)
        described[key] = without(
            {
                "key": key,
                "state": state,
                "function": task["function"],
                "nbytes": task["size_bytes"],
                "who_has": task["workers"] if state == "memory" else [],
                "processing_on": next(iter(task["workers"]), None) if state == "processing" else None,
            }
        )

    def workers() -> dict[str, Any]:
        return {
            info["address"]: without(
                {
                    **describe_worker(info),
                    "address": info["address"],
                    "processing": list(held[info["address"]]["processing"]),
                    "has_what": list(held[info["address"]]["memory"]),
                }
            )
            for info in infos
        }

    return {
        "scheduler": without({**identity, "workers": workers(), "tasks": described}),
        "workers": workers(),
        "versions": {
            "scheduler": {"host": {}, "packages": {}},
            "workers": {info["address"]: {"packages": info["versions"]} for info in infos},
            "client": {"packages": {"whimbrel": _core.__version__}},
        },
    }


def write(state: dict[str, Any], url: str, format: str, storage_options: dict[str, Any]) -> None:
    suffix, package = FORMATS[format]
    codec = _module(format, package)
    data = gzip.compress(codec.packb(state)) if format == "msgpack" else codec.safe_dump(state).encode()
    url = url.removesuffix(suffix) + suffix
    with contextlib.ExitStack() as stack:
        if "://" in url or storage_options:
            file = stack.enter_context(_module("fsspec", "fsspec").open(url, "wb", **storage_options))
        else:
            path = os.path.abspath(os.path.expanduser(url))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = stack.enter_context(open(path, "wb"))
        file.write(data)


def _module(name: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this dump needs {name}\nhint: pip install {package}") from error
