"""``python -m whimbrel script.py``: runs Python again, with Whimbrel in the place of ``distributed``."""

import os
import sys

from whimbrel._compat import ALIAS_FOLDER

USAGE = """\
usage: python -m whimbrel (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

Runs it as Python does, except that `dask.distributed` and `distributed` are Whimbrel.
Schedulers and workers are started by the `whimbrel` command."""


def _interpreter_options() -> list[str]:
    """What came before our own ``-m whimbrel``, which may also be written ``-umwhimbrel``."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not options or not options[-1].endswith("whimbrel"):
        return []
    flags = (options.pop().removesuffix("whimbrel") or options.pop()).removesuffix("m")
    return options if flags == "-" else [*options, flags]


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment:
        sys.exit(
            "error: python -m whimbrel needs PYTHONPATH, which -E and -I turn off\n"
            "hint: call whimbrel.install() at the top of the script instead"
        )
    # Python itself runs the script, so argv, `__main__`, tracebacks and the exit code are its own.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ALIAS_FOLDER, os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])


if __name__ == "__main__":
    main()
