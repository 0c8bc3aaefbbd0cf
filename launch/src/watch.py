"""Runs a script, ``-m MODULE`` or ``-c CODE`` as Python would, and notes a failure before Python exits.

It runs in the user's own Python, which may be old and need not have Whimbrel.
"""

import os
import sys


def run() -> None:
    main, (first, *rest) = sys.modules["__main__"], sys.argv[1:]
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
        return
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if first == "-m" else os.path.dirname(os.path.realpath(first))
    if first == "-m":
        import runpy

        sys.argv[:] = [first, *rest[1:]]
        # The interpreter's own way, and the only one that leaves the module as ``__main__`` afterwards.
        runpy._run_module_as_main(rest[0])
        return
    from importlib.machinery import SourceFileLoader

    sys.argv[:] = [first, *rest]
    path = os.path.abspath(first)
    main.__file__, main.__cached__, main.__loader__ = path, None, SourceFileLoader("__main__", path)
    exec(compile(main.__loader__.get_data(path), path, "exec"), vars(main))


def note(code: int) -> None:
    if code and os.getpid() == pid:
        with open(notice, "w") as file:
            file.write(str(code))


pid, notice = os.getpid(), os.environ.pop("WHIMBREL_WATCH_NOTICE")
try:
    run()
except SystemExit as end:
    note(end.code % 256 if isinstance(end.code, int) else int(end.code is not None))
    raise
except Exception as error:
    note(1)
    failure = error
else:
    failure = None
if failure is not None:
    # Without the two frames of this file.
    failure.__traceback__ = failure.__traceback__.tb_next.tb_next
    sys.excepthook(type(failure), failure, failure.__traceback__)
    sys.exit(1)
