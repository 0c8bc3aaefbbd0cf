"""Functions are never stale, never share state between tasks, and are not pickled needlessly."""

import functools
import operator
import textwrap

import pytest

from whimbrel import _core
from whimbrel._codec import functions


def script(source):
    """A namespace like that of a script, whose definitions can travel only by value."""
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(source), namespace)
    return namespace


def run_as_task(function):
    return _core.load_function(*_core.dump_function(function))[0]()


@pytest.fixture
def picklings(monkeypatch):
    """The functions that were pickled anew."""
    _core.dump_function(lambda: "imports cloudpickle")
    seen, funcname = [], functions.funcname
    monkeypatch.setattr(functions, "funcname", lambda function: seen.append(function) or funcname(function))
    return seen


CHANGES = {
    "global": ("n = 1\ndef f(): return n", "n = 2"),
    "global in nested code": ("n = 1\ndef f(): return [n for _ in 'a'][0]", "n = 2"),
    "shadowed builtin": ("def f(): return abs(1)", "abs = lambda _: 2"),
    "list": ("n = [1]\ndef f(): return n[0]", "n[0] = 2"),
    "dict in a tuple": ("n = ({'a': 1},)\ndef f(): return n[0]['a']", "n[0]['a'] = 2"),
    "set": ("n = {1}\ndef f(): return max(n)", "n.add(2)"),
    "array": ("import numpy\nn = numpy.ones(1)\ndef f(): return n[0]", "n[0] = 2"),
    "instance": ("class C: pass\nc = C()\nc.n = 1\ndef f(): return c.n", "c.n = 2"),
    "class attribute": ("class C: n = 1\ndef f(): return C.n", "C.n = 2"),
    "default": ("def f(n=1): return n", "f.__defaults__ = (2,)"),
    "keyword default": ("def f(*, n=1): return n", "f.__kwdefaults__['n'] = 2"),
    "attribute": ("def f(): return f.n\nf.n = 1", "f.n = 2"),
    "code": ("def f(): return 1", "f.__code__ = (lambda: 2).__code__"),
    "cell": ("f = (lambda n: lambda: n)(1)", "f.__closure__[0].cell_contents = 2"),
    "another closure": ("make = lambda n: lambda: n\nf = make(1)", "f = make(2)"),
    "callee": ("def g(): return 1\ndef f(): return g()", "def g(): return 2"),
    "callee's global": ("n = 1\ndef g(): return n\ndef f(): return g()", "n = 2"),
    "partial": ("import functools\nf = functools.partial(lambda n: n, n=1)", "f.keywords['n'] = 2"),
    "method": ("class C:\n def g(self): return self.n\nc = C()\nc.n = 1\nf = c.g", "c.n = 2"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_next_task(name):
    source, change = CHANGES[name]
    namespace = script(source)
    before = _core.dump_function(namespace["f"])
    assert run_as_task(namespace["f"]) == 1
    exec(change, namespace)
    assert _core.dump_function(namespace["f"]) != before
    assert run_as_task(namespace["f"]) == 2


UNCHANGED = {
    "plain": "def f(x: int = 1): return x + 1",
    "recursive": "def f(n): return n and f(n - 1)",
    "modules": "import os, numpy\nfrom math import sqrt\nf = lambda: (os, numpy, sqrt)",
    "settings": "settings = {'a': [1, 2]}\nf = lambda: settings",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n x: int = 1\nf = lambda: C()",
    "enum": "import enum\nclass C(enum.Enum):\n A = 1\nf = lambda: C.A",
    "named tuple": "import collections\nC = collections.namedtuple('C', 'x')\nf = lambda: C(1)",
    "importable": "from textwrap import dedent as f",
    "builtin": "f = len",
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_an_unchanged_function_is_not_pickled_again(name, picklings):
    function = script(UNCHANGED[name])["f"]
    first = _core.dump_function(function)
    assert _core.dump_function(function) == first
    picklings.clear()
    assert _core.dump_function(function) == first
    assert picklings == []


def test_an_equal_closure_made_anew_is_not_pickled_again(picklings):
    make = script("make = lambda n: lambda: n")["make"]
    for _ in range(5):
        _core.dump_function(make(1))
    assert len(picklings) == 1


STATEFUL = {
    "global": "n = 0\ndef f():\n global n\n n += 1\n return n",
    "new global": "def f():\n g = globals()\n g['n'] = g.get('n', 0) + 1\n return g['n']",
    "cell": "def make(n):\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nf = make(0)",
    "list": "n = []\ndef f():\n n.append(0)\n return len(n)",
    "default": "def f(n=[]):\n n.append(0)\n return len(n)",
    "attribute": "def f():\n f.n = getattr(f, 'n', 0) + 1\n return f.n",
    "callee": "n = 0\ndef g():\n global n\n n += 1\n return n\nf = lambda: g()",
    "iterator": "n = iter(range(1, 9))\nf = lambda: next(n)",
}


@pytest.mark.parametrize("name", STATEFUL)
def test_no_task_leaves_state_for_the_next(name):
    dumped = _core.dump_function(script(STATEFUL[name])["f"])
    for _ in range(3):
        function, shareable = _core.load_function(*dumped)
        assert not shareable
        assert function() == 1


def test_a_function_that_can_keep_no_state_is_shared():
    dumped = _core.dump_function(script("n = (1, 'a')\ng = lambda: n\nf = lambda: g()")["f"])
    assert _core.load_function(*dumped)[1]


def test_a_copy_that_no_task_altered_is_not_loaded_again():
    dumped = _core.dump_function(script("n = {'a': 1}\nf = lambda: n['a']")["f"])
    assert _core.load_function(*dumped)[0] is _core.load_function(*dumped)[0]


def test_an_instance_that_comes_home_leaves_its_class_alone():
    namespace = script("n = 1\nclass C:\n def get(self): return n")
    arrived = _core.loads(_core.dumps(namespace["C"]()))
    namespace["n"] = 2
    assert type(arrived) is namespace["C"]
    assert arrived.get() == 2


def test_a_function_keeps_its_file_name():
    function, _ = _core.load_function(*_core.dump_function(lambda: 1))
    assert function.__code__.co_filename == __file__


@pytest.mark.parametrize(
    ("function", "name"),
    [(lambda: 1, "lambda"), (functools.partial(operator.add, 1), "add"), (dict, "dict"), ("".join, "join")],
)
def test_functions_are_named_as_in_dask(function, name):
    assert _core.dump_function(function)[0] == name


def test_a_module_beside_the_script_is_found_from_elsewhere(run_script, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "beside.py").write_text("def answer(): return 42")
    sender = """
        import os, sys
        from whimbrel import _core
        os.chdir(sys.argv[1])
        sys.path.append("lib")
        import beside
        print(_core.dump_function(beside.answer))
    """
    dumped = run_script(sender, str(tmp_path)).stdout.strip()
    assert (
        run_script(f"from whimbrel import _core; print(_core.load_function(*{dumped})[0]())").stdout == "42\n"
    )
