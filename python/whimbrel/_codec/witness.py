"""Draws up the facts that, while they hold, prove that a function would pickle as it did.

A fact is `(subject, part, name, kind, value)`, and the extension checks it by identity. The subject
`None` stands for the function in question, so that a closure made anew can match an earlier one.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
from typing import Any, NamedTuple

from whimbrel._codec.pickling import is_importable, is_module_importable, modules_by_value

Fact = tuple[Any, int, Any, int, Any]

# Which part of the subject: itself, an attribute, or an item of a dict.
_ITSELF, _ATTRIBUTE, _ITEM = range(3)
# What must be true of it. Contents are a container's items, or a dict's keys and values in turn.
_ABSENT, _SAME, _LENGTH, _CONTENTS, _CELLS = range(5)

# Checking more would take longer than pickling.
_MAX_OBJECTS = 2000

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), types.CodeType})
_UNCHANGING = frozenset(
    {
        *("builtins.getset_descriptor", "builtins.member_descriptor", "builtins.method_descriptor"),
        *("builtins.wrapper_descriptor", "builtins.object", "builtins.NotImplementedType"),
        *("collections._tuplegetter", "_collections._tuplegetter", "dataclasses._HAS_DEFAULT_FACTORY_CLASS"),
        *("datetime.date", "datetime.datetime", "datetime.time", "datetime.timedelta", "datetime.timezone"),
        *("decimal.Decimal", "fractions.Fraction", "uuid.UUID", "re.Pattern"),
        *("pathlib.PosixPath", "pathlib._local.PosixPath", "logging.Logger", "logging.RootLogger"),
        *("numpy.ufunc", "numpy._ArrayFunctionDispatcher", "numpy.bool"),
        *("numpy.float64", "numpy.float32", "numpy.int64", "numpy.int32"),
    }
)
_CURRY_ATTRIBUTES = frozenset(
    {"_partial", "_sigspec", "_has_unknown_args", "__doc__", "__module__", "__name__", "__qualname__"}
)
_REFLECTION = frozenset({"globals", "vars", "exec", "eval", "setattr", "delattr"})


class _Code(NamedTuple):
    globals: tuple[str, ...]
    writes: bool  # It may assign to a global, a cell or an attribute.


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> _Code:
    import dis

    names: dict[str, None] = {}
    writes = False
    pending = [code]
    while pending:
        inner = pending.pop()
        pending += [constant for constant in inner.co_consts if isinstance(constant, types.CodeType)]
        writes |= any(name in _REFLECTION or name.startswith("__") for name in inner.co_names)
        for instruction in dis.get_instructions(inner):
            action, _, place = instruction.opname.partition("_")
            if place in ("GLOBAL", "NAME", "FROM_DICT_OR_GLOBALS") and action != "IMPORT":
                names[instruction.argval] = None
            if action in ("STORE", "DELETE"):
                writes |= place in ("GLOBAL", "ATTR") or (
                    place == "DEREF" and instruction.argval in code.co_freevars
                )
    return _Code(tuple(names), writes)


class _UnprovableError(Exception):
    """The function reaches something that can change unseen."""


class Witness:
    """`facts` is `None` if nothing can be proved. `shareable` says that no call can leave state."""

    def __init__(self, function: Any, *, is_copy: bool) -> None:
        self._is_copy = is_copy
        self._facts: list[Fact] = []
        self._pending: list[Any] = []
        self.shareable = True
        self.facts: list[Fact] | None = self._facts
        try:
            self._walk(function)
        except Exception:  # Looking at an object may run its own code, or find an empty cell.
            self.facts, self.shareable = None, False

    def _walk(self, root: Any) -> None:
        if type(root) is types.FunctionType and not is_importable(root):
            self._function(root, None)
        else:
            self._pending.append(root)
        seen: dict[int, Any] = {}
        while self._pending:
            obj = self._pending.pop()
            if type(obj) not in _SCALARS and id(obj) not in seen:
                seen[id(obj)] = obj
                self._object(obj)
            if len(seen) + len(self._pending) > _MAX_OBJECTS:
                raise _UnprovableError
        if id(root) in seen:
            self._facts.insert(0, (None, _ITSELF, None, _SAME, root))
        if not self._is_copy:
            self._contents(sys, _ATTRIBUTE, "path", sys.path, follow=False)
        if "cloudpickle" in sys.modules:
            by_value = modules_by_value()
            kind, value = (_CONTENTS, list(by_value)) if by_value else (_LENGTH, 0)
            self._facts.append((by_value, _ITSELF, None, kind, value))
        else:
            self._facts.append((sys.modules, _ITEM, "cloudpickle", _ABSENT, None))

    def _object(self, obj: Any) -> None:
        cls = type(obj)
        name = f"{cls.__module__}.{cls.__name__}"
        if cls in (tuple, frozenset):
            self._follow(obj)
        elif cls in (list, set, dict):
            self.shareable = False
            self._contents(obj, _ITSELF, None, obj)
        elif cls is types.FunctionType or issubclass(cls, type):
            if is_importable(obj):
                self._importable(obj)
            elif cls is types.FunctionType:
                self._function(obj, obj)
            else:
                self._class(obj)
        elif cls is types.ModuleType and is_module_importable(obj.__name__):
            if obj.__package__ and not self._is_copy:
                # Its pickle names those of its submodules that have been imported.
                self._facts.append((sys.modules, _ITSELF, None, _LENGTH, len(sys.modules)))
        elif cls is types.BuiltinFunctionType or cls is types.MethodType:
            if not isinstance(obj.__self__, types.ModuleType):
                self._pending += [obj.__self__, getattr(obj, "__func__", None)]
        elif cls is functools.partial:
            self._attributes(obj, obj, "func", "args")
            self._containers(obj, obj, "keywords", "__dict__")
        elif cls is property:
            self._pending += [obj.fget, obj.fset, obj.fdel]
        elif cls in (classmethod, staticmethod):
            self._pending.append(obj.__func__)
        elif cls is slice:
            self._pending += [obj.start, obj.stop, obj.step]
        elif isinstance(obj, enum.Enum):
            self._pending += [cls, obj.value]
        elif cls.__module__ == "numpy.dtypes" and obj.names is None and obj.metadata is None:
            pass
        elif name == "functools._lru_cache_wrapper" and is_importable(obj):
            self._importable(obj)
        elif name == "toolz.functoolz.curry" and vars(obj).keys() <= _CURRY_ATTRIBUTES:
            self._attributes(obj, obj, "_partial")
            self._facts.append((obj, _ATTRIBUTE, "__dict__", _LENGTH, len(vars(obj))))
        elif name == "toolz.functoolz.Compose":
            self._attributes(obj, obj, "first", "funcs")
        elif name not in _UNCHANGING:
            raise _UnprovableError

    def _importable(self, definition: Any) -> None:
        # Once its module is reloaded, it can be sent only by value.
        namespace = vars(sys.modules[definition.__module__])
        name = sys.intern(definition.__qualname__.partition(".")[0])
        if name in namespace:
            self._facts.append((namespace, _ITEM, name, _SAME, namespace[name]))

    def _function(self, function: Any, subject: Any) -> None:
        code = _read_code(function.__code__)
        self.shareable &= not code.writes
        self._attributes(function, subject, "__code__", "__name__", "__qualname__", "__module__", "__doc__")
        self._containers(function, subject, "__defaults__", "__kwdefaults__", "__dict__")
        self._contents(subject, _ATTRIBUTE, "__annotations__", function.__annotations__, follow=False)
        if function.__closure__:
            cells = [cell.cell_contents for cell in function.__closure__]
            self._facts.append((subject, _ATTRIBUTE, "__closure__", _CELLS, cells))
            self._follow(cells)
        namespace = function.__globals__
        self._facts.append((subject, _ATTRIBUTE, "__globals__", _SAME, namespace))
        if self._is_copy:
            self._facts.append((namespace, _ITSELF, None, _LENGTH, len(namespace)))
        for name in code.globals:
            self._facts.append(
                (namespace, _ITEM, name, _SAME if name in namespace else _ABSENT, namespace.get(name))
            )
            self._pending.append(namespace.get(name))

    def _class(self, cls: Any) -> None:
        self.shareable = False
        self._attributes(cls, cls, "__bases__", "__class__")
        members = dict(vars(cls))
        self._contents(cls, _ATTRIBUTE, "__dict__", members, follow=False)
        # The rest is the bookkeeping of dataclasses, enums and abstract classes.
        self._follow(
            [
                member
                for name, member in members.items()
                if callable(member)
                or isinstance(member, classmethod)
                or not (name == "_abc_impl" or name[:1] == name[-1:] == "_")
            ]
        )

    def _attributes(self, obj: Any, subject: Any, *names: str) -> None:
        for name in names:
            value = getattr(obj, name)
            self._facts.append((subject, _ATTRIBUTE, name, _SAME, value))
            self._pending.append(value)

    def _containers(self, obj: Any, subject: Any, *names: str) -> None:
        for name in names:
            container = getattr(obj, name)
            if container is None:
                self._facts.append((subject, _ATTRIBUTE, name, _SAME, None))
            else:
                self._contents(subject, _ATTRIBUTE, name, container)

    def _contents(self, subject: Any, part: int, name: Any, container: Any, *, follow: bool = True) -> None:
        if len(container) > _MAX_OBJECTS:
            raise _UnprovableError
        is_dict = isinstance(container, dict)
        contents = [obj for item in container.items() for obj in item] if is_dict else list(container)
        self._facts.append((subject, part, name, _CONTENTS, contents))
        if follow:
            self._follow(contents)

    def _follow(self, objects: Any) -> None:
        self._pending += [obj for obj in objects if type(obj) not in _SCALARS]
