"""Dask's preloads: modules whose ``dask_setup`` and ``dask_teardown`` run with a scheduler or worker."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any


class Preloads:
    """Each source is a ``.py`` file, a module's name, or Python text. ``argv`` is for click commands."""

    def __init__(self, sources: Any = None, argv: Any = None) -> None:
        given = [sources] if isinstance(sources, str | os.PathLike) else sources or ()
        self.sources = [_checked(os.fspath(source)) for source in given]
        words = [argv] if isinstance(argv, str) else list(argv or ())
        is_for_all = all(isinstance(word, str) for word in words)
        self._argvs: list[Sequence[str]] = [words] * len(self.sources) if is_for_all else words
        if len(self._argvs) != len(self.sources) or (words and not self.sources):
            raise ValueError("preload_argv is one list of words, or a list for each preload")

    def set_up(self, subject: object, modules: list[ModuleType]) -> Iterator[object]:
        """Yields what each ``dask_setup`` returns, which the caller awaits, and adds to ``modules``."""
        for source, argv in zip(self.sources, self._argvs, strict=True):
            module = _load(source)
            if hasattr(setup := getattr(module, "dask_setup", None), "make_context"):
                command: Any = setup
                yield command.callback(subject, **command.make_context("dask_setup", list(argv)).params)
            elif setup is not None:
                yield setup(subject)
            modules.append(module)


def tear_down(subject: object, modules: list[ModuleType]) -> Iterator[object]:
    """Empties ``modules``, and yields what each ``dask_teardown`` returns."""
    while modules:
        if (teardown := getattr(modules.pop(), "dask_teardown", None)) is not None:
            yield teardown(subject)


def _is_file(source: str) -> bool:
    return source.endswith(".py") and "\n" not in source


def _checked(source: str) -> str:
    if source.startswith(("http://", "https://")):
        raise NotImplementedError(f"a preload from {source} is not supported\nhint: give its text, or a file")
    if _is_file(source) and not os.path.isfile(source):
        raise FileNotFoundError(f"the preload {source} does not exist")
    return os.path.abspath(source) if _is_file(source) else source


def _load(source: str) -> ModuleType:
    if _is_file(source):
        name = os.path.basename(source).removesuffix(".py")
        spec = importlib.util.spec_from_file_location(name, source)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(name, module)
        spec.loader.exec_module(module)
        return module
    if all(part.isidentifier() for part in source.split(".")):
        return importlib.import_module(source)
    module = ModuleType("preload")
    exec(compile(source, "<preload>", "exec"), vars(module))
    return module
