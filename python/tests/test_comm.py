"""One suite for every transport: ``whimbrel.comm``."""

import asyncio
import functools
import os
import signal
import socket
import ssl

import numpy as np
import pandas as pd
import pytest
from transports import PORTED, SCHEMES, needs

from whimbrel import Security, comm
from whimbrel.comm import CommClosedError, connect, listen, parse_address, to_serialize
from whimbrel.comm.registry import backends, get_backend


def run(test):
    @functools.wraps(test)
    def running(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return running


@pytest.fixture(params=SCHEMES)
def address(request):
    needs(request.param)
    return f"{request.param}://{'127.0.0.1' if request.param in PORTED else ''}"


@pytest.fixture(params=PORTED)
def scheme(request):
    needs(request.param)
    return request.param


async def echo(comm):
    while True:
        await comm.write(await comm.read())


async def pair(address, listen_args=None, **connection_args):
    """The dialler's end and the listener's, which outlive the listener."""
    accepted = asyncio.Queue()
    async with listen(address, accepted.put_nowait, **(listen_args or {})) as listener:
        return await connect(listener.contact_address, **connection_args), await accepted.get()


async def across(ours, theirs, message):
    size, arrived = await asyncio.gather(ours.write(message), theirs.read())
    assert size > 0
    return arrived


@run
async def test_messages_go_both_ways_until_one_end_closes(address):
    ours, theirs = await pair(address)
    assert await across(ours, theirs, {"op": "ping", "data": (1, b"\0")}) == {
        "op": "ping",
        "data": (1, b"\0"),
    }
    assert await across(theirs, ours, None) is None
    assert (ours.peer_address, ours.local_address) == (theirs.local_address, theirs.peer_address)
    assert parse_address(ours.local_address)[0] == parse_address(address)[0]
    assert not ours.closed()

    await ours.write("last")
    await ours.close()
    assert await theirs.read() == "last"
    for refused in (ours.read, theirs.read, lambda: ours.write(1), lambda: theirs.write(1)):
        with pytest.raises(CommClosedError):
            await refused()
    assert ours.closed() and theirs.closed()


@run
async def test_arrays_and_frames_arrive_inside_messages(address):
    ours, theirs = await pair(address)
    big = np.arange(600_000.0).reshape(1000, 600)
    for array in [big, big.T, big[::2, ::3], np.empty((0, 3), "u1"), np.array(7), np.array(["a", None])]:
        marked, bare = (await across(ours, theirs, {"data": [to_serialize(array), array.copy()]}))["data"]
        np.testing.assert_array_equal(marked, array, strict=True)
        np.testing.assert_array_equal(bare, array, strict=True)
        assert marked.flags.writeable
    frame = pd.DataFrame({"a": [1, 2, None], "b": ["x", "y", None]}, index=[4, 5, 6])
    for value in [frame, frame.iloc[:0], frame[[]], pd.DataFrame()]:
        pd.testing.assert_frame_equal((await across(ours, theirs, {"df": to_serialize(value)}))["df"], value)
    for value in [frame.a, frame.a.iloc[:0]]:
        pd.testing.assert_series_equal(await across(ours, theirs, to_serialize(value)), value)


@run
async def test_many_clients_at_once_get_their_own_answers_in_order(address):
    async def talk(number):
        comm = await connect(listener.contact_address)
        sent = [(number, turn, bytes(turn * 30_000)) for turn in range(4)]
        await asyncio.gather(*map(comm.write, sent))
        assert await asyncio.gather(*(comm.read() for _ in sent)) == sent
        await comm.close()

    async with listen(address, echo) as listener:
        await asyncio.gather(*map(talk, range(40)))


@run
async def test_a_cancelled_read_or_a_dropped_comm_closes_both_ends(address):
    ours, theirs = await pair(address)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ours.read(), 0.01)
    assert ours.closed()
    with pytest.raises(CommClosedError):
        await theirs.read()

    async with listen(address, lambda comm: None) as listener:
        with pytest.raises(CommClosedError):
            await (await connect(listener.contact_address)).read()


@run
async def test_a_value_that_will_not_pickle_leaves_the_comm_open(address):
    ours, theirs = await pair(address)
    with pytest.raises(TypeError, match="serialize"):
        await ours.write({"rows": (row for row in "ab")})
    assert await across(ours, theirs, 1) == 1


@run
async def test_an_address_is_taken_until_its_listener_stops(address):
    async with listen(address, echo) as first:
        with pytest.raises(OSError, match="already in use"):
            await listen(first.listen_address, echo)
    with pytest.raises(OSError, match="nothing answers"):
        await connect(first.contact_address, timeout=0.2)
    # A dialler may come first.
    dialling = asyncio.ensure_future(connect(first.contact_address))
    async with listen(first.listen_address, echo) as second:
        assert second.contact_address == first.contact_address
        comm = await dialling
        assert await across(comm, comm, "again") == "again"


@run
async def test_another_secret_is_refused_at_once(address, monkeypatch):
    heard = []
    async with listen(address, heard.append) as listener:
        monkeypatch.setenv("WHIMBREL_SECRET", "another")
        with pytest.raises(OSError, match="different secret"):
            await connect(listener.contact_address, timeout=3600)
    assert not heard


@pytest.mark.parametrize(("host", "spelled"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")])
@run
async def test_a_port_is_chosen_or_given_on_ipv4_and_ipv6(scheme, host, spelled):
    async with listen(f"{scheme}://{spelled}:0", echo) as listener:
        chosen = listener.get_host_port()[1]
        assert chosen > 0
    # While this socket is bound and does not listen, no other test can be given the port.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((host, 0))
        port = held.getsockname()[1]
        async with listen(f"{scheme}://{spelled}:{port}", echo) as listener:
            assert listener.get_host_port() == (host, port)
            comm = await connect(listener.contact_address)
            assert comm.peer_address == listener.contact_address == f"{scheme}://{spelled}:{port}"
            assert await across(comm, comm, host) == host


PEER = """
    import asyncio, sys
    from whimbrel.comm import connect

    async def main():
        comm = await connect(sys.argv[1])
        await comm.write(await comm.read())
        if sys.argv[2] == "stays":
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["exits", "stays"])
@pytest.mark.parametrize("address", [scheme for scheme in SCHEMES if scheme != "inproc"], indirect=True)
@run
async def test_the_end_of_another_process_is_noticed_and_loses_nothing(address, ending, start_script):
    accepted, data = asyncio.Queue(), os.urandom(3 << 20)
    async with listen(address, accepted.put_nowait) as listener:
        peer = start_script(PEER, listener.contact_address, ending)
        comm = await accepted.get()
    assert await across(comm, comm, data) == data
    if ending == "stays":
        peer.send_signal(signal.SIGHUP)
    with pytest.raises(CommClosedError):
        await comm.read()
    assert (peer.communicate(), peer.returncode) == (("", ""), 0 if ending == "exits" else -signal.SIGHUP)


@run
async def test_extra_info_describes_the_transport(address):
    info = (await pair(address))[0].extra_info
    expected = {"tls": {"cipher", "peercert"}, "ucx": {"ucx_version"}}
    assert set(info) == expected.get(parse_address(address)[0], set())


@run
async def test_certificates_make_tls_the_default_and_are_shown():
    security = Security.temporary()
    ends = await pair(
        "127.0.0.1", security.get_listen_args("scheduler"), **security.get_connection_args("client")
    )
    for end in ends:
        assert end.peer_address.startswith("tls://")
        assert end.extra_info["peercert"] == ssl.PEM_cert_to_DER_cert(security.tls_ca_file)
        assert end.extra_info["cipher"] == ("TLS_AES_128_GCM_SHA256", "TLSv1.3", 128)
    with pytest.raises(OSError, match="encryption is required"):
        await listen("tcp://127.0.0.1", echo, **security.get_listen_args("scheduler"))


@run
async def test_a_backend_can_be_added_and_an_unknown_one_is_named(monkeypatch):
    assert set(backends) == set(SCHEMES)
    assert get_backend("ucx").get_address_host_port("[::1]:5") == ("::1", 5)
    with pytest.raises(ValueError, match="'ours'"):
        listen("ours://127.0.0.1", echo)
    monkeypatch.setitem(backends, "ours", comm.Backend("tls"))
    async with listen("ours://127.0.0.1", echo) as listener:
        assert "cipher" in (await connect(f"ours://127.0.0.1:{listener.get_host_port()[1]}")).extra_info


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"deserialize": False}, NotImplementedError),
        ({"allow_offload": True}, NotImplementedError),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)}, TypeError),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))}|SSLContext"):
        listen("tls://127.0.0.1", echo, **arguments)


@pytest.mark.large
@run
async def test_one_message_of_two_and_a_half_gigabytes(address):
    ours, theirs = await pair(address)
    array = np.arange(2_500_000_000 // 8, dtype="i8")
    arrived = (await across(ours, theirs, {"op": "large", "data": to_serialize(array)}))["data"]
    assert arrived.nbytes == 2_500_000_000
    assert np.array_equal(arrived, array)
    assert await across(ours, theirs, "after") == "after"
