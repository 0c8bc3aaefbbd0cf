"""Addresses as text, taken apart and put together as in Dask."""

from __future__ import annotations

_LOCAL_SCHEMES = ("unix", "inproc")


def parse_address(addr: str, strict: bool = False) -> tuple[str, str]:
    """The scheme, which is ``tcp`` if there is none, and the rest.

    >>> parse_address("ucx://10.0.0.1:8786")
    ('ucx', '10.0.0.1:8786')
    """
    if not isinstance(addr, str):
        raise TypeError(f"an address is text, not {addr!r}")
    scheme, found, loc = addr.strip().rpartition("://")
    if strict and not found:
        raise ValueError(f"the address {addr!r} has no scheme, such as tcp://")
    return scheme.lower() or "tcp", loc


def unparse_address(scheme: str, loc: str) -> str:
    return f"{scheme}://{loc}"


def normalize_address(addr: str) -> str:
    return unparse_address(*parse_address(addr))


def parse_host_port(address: str | tuple[str, int], default_port: int | None = None) -> tuple[str, int]:
    if isinstance(address, tuple):
        return address
    loc = parse_address(address)[1]
    host, found, port = loc.rpartition(":")
    if found and "]" not in port:
        if not port.isdigit():
            raise ValueError(f"the port of the address {address!r} is not a number")
        return host.strip("[]"), int(port)
    if default_port is None:
        raise ValueError(f"the address {address!r} has no port")
    return loc.strip("[]"), default_port


def unparse_host_port(host: str, port: int | None = None) -> str:
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return host if port is None else f"{host}:{port}"


def get_address_host_port(addr: str, strict: bool = False) -> tuple[str, int]:
    if parse_address(addr, strict)[0] in _LOCAL_SCHEMES:
        raise ValueError(f"the address {addr!r} has no host and port")
    return parse_host_port(addr)


def get_address_host(addr: str) -> str:
    return "127.0.0.1" if parse_address(addr)[0] in _LOCAL_SCHEMES else parse_host_port(addr, 0)[0]
