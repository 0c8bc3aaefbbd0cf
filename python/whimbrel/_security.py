"""Dask's ``Security``: the certificates of each role, and whether links must be encrypted."""

from __future__ import annotations

import os
from typing import Any, Self

from whimbrel import _core
from whimbrel._compat.settings import REQUIRE_ENCRYPTION, TLS, Settings

_ROLES = ("client", "scheduler", "worker")
# Each attribute, with its setting under ``distributed.comm.tls``.
_SETTINGS = {
    "tls_ca_file": "ca-file",
    "tls_ciphers": "ciphers",
    "tls_min_version": "min-version",
    "tls_max_version": "max-version",
    **{f"tls_{role}_{part}": f"{role}.{part}" for role in _ROLES for part in ("cert", "key")},
}
# As in Dask's settings, and as `ssl.TLSVersion` counts them.
_TLS_1_2, _TLS_1_3 = (1.2, 0x303), (1.3, 0x304)

Pem = str | os.PathLike[str] | None


class Security:
    """Certificates for ``tls://``, with Dask's arguments. Those left out come from its settings.

    Each of ``tls_ca_file``, ``tls_{client,scheduler,worker}_cert`` and ``..._key`` is the path of a PEM file,
    or its text. A key may be in its certificate's file. Giving any implies ``require_encryption``, which
    makes ``tls://`` the default and refuses ``tcp://`` and ``ucx://``. With no certificates, ``tls://``
    verifies both ends by the cluster's secret.

    >>> Security.temporary().require_encryption
    True
    """

    __slots__ = ("require_encryption", "extra_conn_args", *_SETTINGS)

    require_encryption: bool
    extra_conn_args: dict[str, Any]
    tls_ca_file: Pem
    tls_ciphers: str | None
    tls_min_version: float | None
    tls_max_version: float | None
    tls_client_cert: Pem
    tls_client_key: Pem
    tls_scheduler_cert: Pem
    tls_scheduler_key: Pem
    tls_worker_cert: Pem
    tls_worker_key: Pem

    def __init__(self, require_encryption: bool | None = None, **kwargs: Any) -> None:
        self.extra_conn_args = kwargs.pop("extra_conn_args", {})
        if unknown := kwargs.keys() - _SETTINGS.keys():
            raise TypeError(f"Unknown parameters: {sorted(unknown)}")
        settings = Settings()
        required = settings.get(REQUIRE_ENCRYPTION, require_encryption)
        self.require_encryption = bool(kwargs if required is None else required)
        for name, setting in _SETTINGS.items():
            setattr(self, name, kwargs[name] if name in kwargs else settings.get(f"{TLS}.{setting}"))

    @classmethod
    def temporary(cls, **kwargs: Any) -> Self:
        """One new certificate for every role, which signs itself and is kept only in memory."""
        cert, key = _core.generate_certificate()
        parts = {f"tls_{role}_{part}": pem for role in _ROLES for part, pem in (("cert", cert), ("key", key))}
        return cls(require_encryption=True, tls_ca_file=cert, **parts, **kwargs)

    def get_tls_config_for_role(self, role: str) -> dict[str, Any]:
        if role not in _ROLES:
            raise ValueError(f"unknown role {role!r}")
        cert, key = getattr(self, f"tls_{role}_cert"), getattr(self, f"tls_{role}_key")
        return {"ca_file": self.tls_ca_file, "ciphers": self.tls_ciphers, "cert": cert, "key": key}

    def get_listen_args(self, role: str) -> dict[str, Any]:
        """Keywords for ``whimbrel.comm.listen``. Their ``ssl_context`` is of use to that alone."""
        context = credentials(self, role) if self.get_tls_config_for_role(role)["cert"] else None
        return {"ssl_context": context, "require_encryption": self.require_encryption}

    def get_connection_args(self, role: str) -> dict[str, Any]:
        """Keywords for ``whimbrel.comm.connect``."""
        return {**self.get_listen_args(role), "extra_conn_args": self.extra_conn_args}

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in ("require_encryption", *_SETTINGS)}
        shown = {name: "(in memory)" if "\n" in str(value) else value for name, value in values.items()}
        return (
            f"Security({', '.join(f'{name}={value}' for name, value in shown.items() if value is not None)})"
        )


def as_security(given: Any) -> Security:
    """What a ``security=`` argument means. An instance of Dask's own class is taken as it is."""
    if given is None or given is False:
        return Security()
    if given is True:
        return Security.temporary()
    if isinstance(given, dict):
        return Security(**given)
    if not hasattr(given, "get_tls_config_for_role"):
        raise TypeError(f"security must be a Security object, not {given!r}")
    security: Security = given
    return security


def credentials(security: Security, role: str) -> _core.Credentials:
    """Reads the role's files, and checks that they fit together."""
    if security.extra_conn_args:
        raise NotImplementedError(
            "Security(extra_conn_args=...) is not supported: host names are not checked"
        )
    if security.tls_max_version not in (None, *_TLS_1_3):
        raise NotImplementedError(
            "Security(tls_max_version=...) is not supported below 1.3, the only version used"
        )
    if security.tls_min_version not in (None, *_TLS_1_2, *_TLS_1_3):
        raise ValueError(f"tls_min_version={security.tls_min_version!r} is neither TLS 1.2 nor 1.3")
    config = security.get_tls_config_for_role(role)
    ca_file, cert, key = (config[name] and os.fspath(config[name]) for name in ("ca_file", "cert", "key"))
    if ca_file and cert:
        return _core.Credentials((ca_file, cert, key or None), security.require_encryption)
    # Settings may hold another role's files, for a cluster that this one has nothing to do with.
    if cert or key or (ca_file and security.require_encryption):
        missing = f"tls_{role}_cert" if ca_file else "tls_ca_file"
        raise ValueError(
            f"the {role}'s Security has no {missing}\nhint: it needs tls_ca_file and tls_{role}_cert"
        )
    return _core.Credentials(None, security.require_encryption)


def with_scheme(address: str, security: Security) -> str:
    """An address with no scheme is ``tls://`` where encryption is required."""
    return f"tls://{address.strip()}" if security.require_encryption and "://" not in address else address
