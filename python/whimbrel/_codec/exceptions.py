"""Carries an exception to another process, with its chain, its notes and its traceback.

Each exception of a chain is pickled apart, beside a description in plain data. Whatever will not
pickle or load costs only itself, and still arrives under its own name and with its message.
"""

from __future__ import annotations

import builtins
import contextlib
import pickle
import traceback
from types import (
    BuiltinFunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    SimpleNamespace,
    TracebackType,
    WrapperDescriptorType,
)
from typing import Any

from whimbrel import _core

_MAX_TEXT = 1 << 16
_MAX_PICKLE_BYTES = 4 << 20
_MAX_EXCEPTIONS = 100
_MAX_FRAMES = 400

_Description = dict[str, Any]


def reduce_exception(error: BaseException) -> Any:
    """Pickle calls `type(error)(*error.args)`, which fails or garbles the message for most classes
    with an `__init__` of their own. This rebuilds them without calling it."""
    cls = type(error)
    if not isinstance(cls.__reduce__, MethodDescriptorType) or cls.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    reduced: Any = error.__reduce__()
    _, args, *rest = reduced
    state = dict(rest[0] or {}) if rest else {}
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            slots = (name for name, slot in vars(base).items() if isinstance(slot, MemberDescriptorType))
            state.update({name: getattr(error, name) for name in slots if hasattr(error, name)})
    if isinstance(error, BaseExceptionGroup):
        args = error.message, list(error.exceptions)
    return _rebuild, (cls, args), state or None, None, None, _set_attributes


def _rebuild(cls: Any, args: tuple[Any, ...]) -> Any:
    new = next(base.__new__ for base in cls.__mro__ if isinstance(base.__new__, BuiltinFunctionType))
    init = next(base.__init__ for base in cls.__mro__ if isinstance(base.__init__, WrapperDescriptorType))
    error = new(cls, *args)
    with contextlib.suppress(TypeError):
        init(error, *args)
    return error


def _set_attributes(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        try:
            object.__setattr__(error, name, value)
        except AttributeError:
            vars(error)[name] = value


def dump(error: BaseException) -> tuple[str, str, bytes]:
    """Its message, its traceback as text, and all that `load` needs."""
    text = _text(error)
    message = f"{type(error).__name__}: {text}" if text else type(error).__name__
    formatted = "".join(traceback.format_exception(error))[-_MAX_TEXT:]
    return _printable(message), _printable(formatted), pickle.dumps(_describe(error, set()))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _text(obj: object) -> str:
    try:
        return str(obj)[:_MAX_TEXT]
    except Exception:
        return f"<{type(obj).__name__} that cannot be printed>"


def _describe(error: BaseException | None, seen: set[int]) -> _Description | None:
    if error is None or id(error) in seen or len(seen) >= _MAX_EXCEPTIONS:
        return None
    seen.add(id(error))
    cls = type(error)
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0, str(frame.f_globals.get("__name__")))
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    notes = getattr(error, "__notes__", ())
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return {
        "pickle": _pickle(error) or _pickle(_without_unpicklables(error)),
        "module": str(cls.__module__),
        "name": cls.__name__,
        "base": next(base.__name__ for base in cls.__mro__ if getattr(builtins, base.__name__, None) is base),
        "text": _text(error),
        "notes": [_text(note) for note in notes] if isinstance(notes, list | tuple) else [],
        "frames": frames,
        "members": [_describe(member, seen) for member in members],
        "cause": _describe(error.__cause__, seen),
        "context": _describe(error.__context__, seen),
        "context_is_cause": error.__context__ is error.__cause__,
        "suppress_context": error.__suppress_context__,
    }


def _pickle(obj: object) -> bytes | None:
    try:
        data = _core.dumps(obj)
    except Exception:
        return None
    return data if len(data) <= _MAX_PICKLE_BYTES else None


def _without_unpicklables(error: BaseException) -> BaseException | None:
    """A copy in which each argument and attribute that will not pickle has become text."""
    try:
        copy: BaseException = _rebuild(
            type(error), tuple(arg if _pickle(arg) else _text(arg) for arg in error.args)
        )
        _set_attributes(
            copy, {name: value if _pickle(value) else _text(value) for name, value in vars(error).items()}
        )
    except Exception:
        return None
    return copy


def load(message: str, formatted: str, data: bytes) -> BaseException:
    if data:
        return _restore(pickle.loads(data))
    error = RuntimeError(message)
    if formatted:
        error.add_note(formatted)
    return error


def _restore(described: _Description, loaded: BaseException | None = None) -> BaseException:
    error = _load(described) if loaded is None else loaded
    state = {
        "__traceback__": _traceback(described["frames"]),
        "__cause__": described["cause"] and _restore(described["cause"]),
        "__context__": described["context"] and _restore(described["context"]),
        "__suppress_context__": described["suppress_context"],
    }
    if described["context_is_cause"]:
        state["__context__"] = state["__cause__"]
    if described["notes"] and not hasattr(error, "__notes__"):
        state["__notes__"] = described["notes"]
    _set_attributes(error, state)
    if isinstance(error, BaseExceptionGroup):
        for member, inner in zip(described["members"], error.exceptions, strict=False):
            if member is not None:
                _restore(member, inner)
    return error


def _load(described: _Description) -> BaseException:
    why = "it could not be pickled"
    try:
        error = described["pickle"] and _core.loads(described["pickle"])
    except Exception as failure:
        why = f"it could not be loaded here: {type(failure).__name__}: {_text(failure)}"
    else:
        if isinstance(error, BaseException):
            return error

    text, base = described["text"], getattr(builtins, described["base"], Exception)
    members = [_load(member) for member in described["members"] if member is not None]
    if issubclass(base, BaseExceptionGroup) and not members:
        base = Exception
    cls = type(described["name"], (base,), {"__module__": described["module"], "__str__": lambda _: text})
    stand_in: BaseException = _rebuild(cls, (text, members) if members else (text,))
    stand_in.__notes__ = [*described["notes"], f"This stands in for the original exception, since {why}"]
    return stand_in


def _traceback(frames: list[tuple[str, str, int, str]]) -> TracebackType | None:
    import tblib

    entry: Any = None
    for file, name, line, module in reversed(frames):
        code = SimpleNamespace(co_filename=file, co_name=name)
        frame = SimpleNamespace(f_code=code, f_lineno=line, f_globals={"__name__": module, "__file__": file})
        entry = SimpleNamespace(tb_frame=frame, tb_lineno=line, tb_next=entry)
    # With no instruction named, no columns of the stand-in code are marked in the real line.
    rebuilt = None
    for stand_in, line in reversed(list(traceback.walk_tb(entry and tblib.Traceback(entry).as_traceback()))):
        rebuilt = TracebackType(rebuilt, stand_in, -1, line)
    return rebuilt
