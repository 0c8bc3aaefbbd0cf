"""What ``Client.get_versions`` runs in each process. An executor can import it without the client."""

import importlib
import platform
import sys
from typing import Any

from whimbrel._executor.versions import installed


def describe_process(packages: list[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, str | None] = dict(installed())
    for name in packages:
        try:
            found[name] = getattr(importlib.import_module(name), "__version__", None)
        except ImportError:
            found[name] = None
    host = {
        "python": ".".join(map(str, sys.version_info)),
        "OS": platform.system(),
        "OS-release": platform.release(),
        "machine": platform.machine(),
        "byteorder": sys.byteorder,
    }
    return {"host": host, "packages": found}
