"""The public names of ``distributed`` that Whimbrel lacks. Each can be imported, and raises when used."""

from __future__ import annotations

from typing import Any, NoReturn

# Each name with its hint. A capital makes it a class, so that it can be subclassed.
NAMES = {
    "CompatibleExecutor": "use Client, or client.get_executor()",
    "NannyPlugin": "use a WorkerPlugin: the process that owns an executor is Rust",
    "get_task_metadata": "tasks carry no metadata; get_task_stream gives their keys, workers and times",
    "span": "use a named client.job, or performance_report around the block",
}

CLIENT = {
    "amm": "use replicate, rebalance and retire_workers",
}

LOCAL_CLUSTER = {
    "from_name": "connect with Client(address)",
    "start_worker": "use LocalCluster.scale",
}


def _refuse(name: str, hint: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported by Whimbrel\nhint: {hint}")


class _Refusal:
    """A method, or an object such as ``client.amm``, that raises when it or a part of it is called."""

    def __init__(self, name: str, hint: str) -> None:
        self._name, self._hint = name, hint
        self.__doc__ = f"Not supported: {hint}."

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self._name, self._hint)

    def __getattr__(self, name: str) -> _Refusal:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Refusal(f"{self._name}.{name}", self._hint)

    def __repr__(self) -> str:
        return f"<{self._name}: not supported>"


def _class(name: str, hint: str) -> type:
    def construct(*_: Any, **__: Any) -> NoReturn:
        _refuse(name, hint)

    return type(
        name, (), {"__new__": construct, "__doc__": f"Not supported: {hint}.", "__module__": __name__}
    )


def _methods(owner: str, hints: dict[str, str]) -> Any:
    members = {name: _Refusal(f"{owner}.{name}", hint) for name, hint in hints.items()}
    return type(f"Unsupported{owner}", (), {**members, "__module__": __name__})


globals().update(
    {name: (_class if name[0].isupper() else _Refusal)(name, hint) for name, hint in NAMES.items()}
)
UnsupportedClient = _methods("Client", CLIENT)
UnsupportedLocalCluster = _methods("LocalCluster", LOCAL_CLUSTER)
