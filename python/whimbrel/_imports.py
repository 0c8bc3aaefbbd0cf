"""Acts on a library once the user imports it, so that nobody pays for importing one that they don't use."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: dict[str, list[Callable[[], object]]] = {}


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Calls ``callback`` as the import of the module ends, or now if it has been imported.

    With two threads it may be called twice.
    """
    _callbacks.setdefault(name, []).append(callback)
    # It stays for good, because removing a finder could make another thread's import skip the next one.
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
    if sys.modules.get(name) is not None:
        __import__(name)  # Another thread may be part of the way through it.
        callback()


class _Watcher:
    """A finder that finds nothing itself."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _WatchedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in list(_callbacks[name]):
            callback()
