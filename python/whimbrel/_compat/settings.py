"""Dask's settings that have a meaning here, read without importing Dask unless a file holds some."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

CONNECT_TIMEOUT = "distributed.comm.timeouts.connect"
REQUIRE_ENCRYPTION = "distributed.comm.require-encryption"
TLS = "distributed.comm.tls"
ALLOWED_FAILURES = "distributed.scheduler.allowed-failures"
WORKER_TTL = "distributed.scheduler.worker-ttl"
IDLE_TIMEOUT = "distributed.scheduler.idle-timeout"
RESOURCES = "distributed.worker.resources"
ENVIRON = "distributed.nanny.environ"
PRE_SPAWN_ENVIRON = "distributed.nanny.pre-spawn-environ"
TEMPORARY_DIRECTORY = "temporary-directory"
SCHEDULER_ADDRESS = "scheduler-address"

# What scripts find in `dask.config` after `install`.
_DEFAULTS = {
    CONNECT_TIMEOUT: "30s",
    ALLOWED_FAILURES: 3,
    WORKER_TTL: "30s",
    IDLE_TIMEOUT: None,
    RESOURCES: {},
    ENVIRON: {},
    PRE_SPAWN_ENVIRON: {},
}

_PRELOAD_HINT = "pass preload= in Python, or register a plugin"
# Going on without these would change what a program does, or who can read its data.
REFUSED = {
    "distributed.client.security-loader": "give the client a Security",
    "distributed.client.preload": _PRELOAD_HINT,
    "distributed.scheduler.preload": _PRELOAD_HINT,
    "distributed.scheduler.blocked-handlers": "whoever has the cluster's secret may do everything",
    "distributed.scheduler.no-workers-timeout": "a task waits for a worker that fits",
    "distributed.nanny.preload": _PRELOAD_HINT,
    "distributed.worker.preload": _PRELOAD_HINT,
    "distributed.worker.blocked-handlers": "whoever has the cluster's secret may do everything",
    "distributed.worker.lifetime.duration": "an executor that leaks is replaced anyway",
}

_INHERITED = "DASK_INTERNAL_INHERIT_CONFIG"
_ABSENT = object()


class Settings:
    """What the user has set, as it stands now."""

    def __init__(self) -> None:
        if "dask" not in sys.modules and _files_hold_settings():
            try:  # noqa: SIM105, as `contextlib` is slow to import.
                import dask  # noqa: F401
            except ImportError:
                pass
        self._config = sys.modules.get("dask.config")
        self._values = self._config.config if self._config else _from_environment()

    def get(self, name: str, given: Any = None) -> Any:
        """``given`` unless it is None, or else the setting, or else None."""
        if given is not None:
            return given
        value = _find(self._values, name)
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if not self._is_default(f"{name}.{key}", item)}
        return None if value is _ABSENT or self._is_default(name, value) else value

    def refuse_unsupported(self, *parts: str) -> None:
        """Raises if a refused setting is set under one of these ``parts`` of ``distributed``."""
        for name, reason in REFUSED.items():
            if name.split(".")[1] in parts and self.get(name):
                raise NotImplementedError(f"Dask's setting {name} is not supported: {reason}")

    def executor_environment(self) -> dict[str, str]:
        """The variables that the settings ask for, and one through which Dask there gets the rest."""
        asked = (self.get(PRE_SPAWN_ENVIRON) or {}) | (self.get(ENVIRON) or {})
        variables = {
            name.upper() if self._is_from_variable(name) else name: item for name, item in asked.items()
        }
        if self._config and (changed := dict(self._changed(self._values, ""))):
            variables[_INHERITED] = self._config.serialize(changed)
        return {name: str(value) for name, value in variables.items() if value is not None}

    def _is_default(self, name: str, value: object) -> bool:
        # Importing `distributed` adds its defaults, which are not ours. The user's equal value is
        # another object.
        return any(_find(defaults, name) is value for defaults in getattr(self._config, "defaults", ()))

    def _changed(self, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        import json

        for key, value in values.items():
            name = f"{prefix}{key}"
            if isinstance(value, dict) and all(isinstance(key, str) and "." not in key for key in value):
                yield from self._changed(value, f"{name}.")
            elif name != "scheduler" and not self._is_default(name, value):
                try:
                    json.dumps(value)
                except (TypeError, ValueError):
                    continue  # An object, such as a thread pool, that only this process can use.
                yield name, value

    @staticmethod
    def _is_from_variable(name: str) -> bool:
        """Dask turns the names in its variables to lower case."""
        return any(
            key.startswith("DASK_DISTRIBUTED__") and key.endswith(f"__{name.upper()}") for key in os.environ
        )


def add_defaults() -> None:
    defaults: dict[str, Any] = {}
    for name, value in _DEFAULTS.items():
        _place(defaults, name.split("."), value)
    sys.modules["dask.config"].update_defaults(defaults)


def command_line(arguments: list[str]) -> list[str]:
    """The arguments of ``whimbrel scheduler`` or ``worker``, with flags for the settings that they lack."""
    command = arguments[0] if arguments else None
    if command not in ("scheduler", "worker") or {"-h", "--help", "-V", "--version"} & set(arguments):
        return arguments
    settings = Settings()
    if command == "scheduler":
        settings.refuse_unsupported("scheduler")
        names = {"--allowed-failures": ALLOWED_FAILURES, "--worker-timeout": WORKER_TTL}
        flags = {flag: settings.get(name) for flag, name in {**names, "--idle-timeout": IDLE_TIMEOUT}.items()}
    else:
        settings.refuse_unsupported("worker", "nanny")
        resources = ",".join(f"{name}={amount}" for name, amount in (settings.get(RESOURCES) or {}).items())
        flags = {"--resources": resources or None, "--local-directory": settings.get(TEMPORARY_DIRECTORY)}
        os.environ.update(settings.executor_environment())
        if address := settings.get(SCHEDULER_ADDRESS):
            os.environ.setdefault("WHIMBREL_SCHEDULER", address)
    given = {argument.partition("=")[0] for argument in arguments}
    added = [f"{flag}={value}" for flag, value in flags.items() if value is not None and flag not in given]
    if not any(flag.startswith("--tls-") for flag in given):
        added += _tls_flags(settings, command, arguments)
    return [command, *added, *arguments[1:]]


def _tls_flags(settings: Settings, role: str, arguments: list[str]) -> list[str]:
    """As in Dask, certificates in the settings serve once encryption is required, or ``tls`` is asked for."""
    words = [word.rpartition("=")[2] for word in (*arguments, os.environ.get("WHIMBREL_SCHEDULER", ""))]
    if not settings.get(REQUIRE_ENCRYPTION) and not any(word.partition("://")[0] == "tls" for word in words):
        return []
    names = {"ca-file": "ca-file", "cert": f"{role}.cert", "key": f"{role}.key"}
    files = {flag: settings.get(f"{TLS}.{name}") for flag, name in names.items()}
    if not files["cert"] and not settings.get(REQUIRE_ENCRYPTION):
        return []
    return ["--require-encryption", *(f"--tls-{flag}={path}" for flag, path in files.items() if path)]


def _find(values: Any, name: str) -> Any:
    for part in name.split("."):
        if not isinstance(values, dict):
            return _ABSENT
        values = values.get(part, values.get(part.replace("-", "_"), _ABSENT))
    return values


def _place(values: dict[str, Any], path: list[str], value: object) -> None:
    for part in path[:-1]:
        if not isinstance(values.get(part), dict):
            values[part] = {}
        values = values[part]
    values[path[-1]] = value


def _from_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    if inherited := os.environ.get(_INHERITED):
        import base64
        import json

        for name, value in json.loads(base64.urlsafe_b64decode(inherited)).items():
            _place(values, name.split("."), value)
    for name in os.environ:
        if name.startswith("DASK_"):
            _place(values, name.removeprefix("DASK_").lower().split("__"), _interpret(os.environ[name]))
    return values


def _interpret(text: str) -> Any:
    import ast

    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return {"none": None, "null": None, "false": False, "true": True}.get(text.lower(), text)


def _files_hold_settings() -> bool:
    """Whether a file that Dask would read may hold one of ours. Dask leaves some that are all comments."""
    places = {
        os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"),
        os.path.join(sys.prefix, "etc", "dask"),
        os.path.expanduser("~/.config/dask"),
        os.environ.get("DASK_CONFIG", ""),
    }
    for place in filter(os.path.exists, places):
        try:
            paths = [entry.path for entry in os.scandir(place)] if os.path.isdir(place) else [place]
        except OSError:
            continue
        if any(_holds_settings(path) for path in paths if path == place or path.lower().endswith(_ENDINGS)):
            return True
    return False


_ENDINGS = (".yaml", ".yml", ".json")


def _holds_settings(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            text = b" ".join(line.partition(b"#")[0] for line in file)
    except OSError:
        return False
    return any(word in text for word in (b"distributed", b"temporary", b"scheduler"))
