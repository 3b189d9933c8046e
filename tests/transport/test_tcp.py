import asyncio
import contextlib
import os
import socket
import ssl
import struct
import subprocess

import numpy as np
import pytest
import uvloop

from kvrouterd.transport.interface import TransportError
from kvrouterd.transport.tcp import connections, endpoint
from kvrouterd.transport.tcp.connections import Listener, dial
from kvrouterd.transport.tcp.endpoint import TcpEndpoint
from kvrouterd.transport.tcp.frames import PoolFile
from kvrouterd_client import Credentials
from kvrouterd_client._protocol.credentials import certificates
from tests.certificates import issue_certificates
from tests.support import MIB, random_bytes
from tests.transport.test_ucx import post


@pytest.fixture
def pool(tmp_path):
    memory = np.memmap(tmp_path / "pool", np.uint8, "w+", shape=8 * MIB + 100)
    memory[:] = random_bytes(len(memory))
    with (tmp_path / "pool").open("rb") as file:
        yield PoolFile(np.asarray(memory[100:]), file.fileno(), 100)


def run(scenario, pool=None, tls=None):
    """Gives the scenario the owner's endpoint, and the reader's socket."""

    async def main():
        listener = Listener("127.0.0.1", 0, tls and (lambda: tls.server_context))
        with contextlib.closing(listener), listener.expecting() as (key, arrival):
            theirs = await dial("127.0.0.1", listener.port, key, tls and (tls.client_context, "kvrouterd"))
            with theirs, contextlib.closing(TcpEndpoint(await arrival, pool)) as owner:
                await asyncio.wait_for(scenario(owner, theirs), 30)

    uvloop.run(main())


async def turns(count=200):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_batches_of_any_sizes_arrive_in_order_in_their_own_buffers(pool, tmp_path, uses_tls):
    tls = certificates(Credentials(**issue_certificates(tmp_path))) if uses_tls else None
    random, elsewhere = np.random.default_rng(0), random_bytes(8 * MIB)
    sizes = [0, 1, 7, 4088, 4096, 4097, 16385, 32 << 10, (32 << 10) + 1, 300_000, 3 * MIB]

    def batch():
        for size in random.choice(sizes, random.integers(1, 6)).tolist():
            start = random.integers(0, 5 * MIB)
            yield (pool.memory if random.random() < 0.7 else elsewhere)[start : start + size]

    async def scenario(owner, connection):
        batches = [list(batch()) for _ in range(60)]
        batches.append([pool.memory[start : start + MIB] for start in (0, MIB, 3 * MIB)])
        batches.append([pool.memory[start : start + 100] for start in range(4000)])
        landed = [[np.zeros(len(each) + 9, np.uint8) for each in sent] for sent in batches]
        with contextlib.closing(TcpEndpoint(connection, None)) as reader:
            assert reader.transports == ("tcp+tls" if uses_tls else "tcp")
            waits = [post(reader.receive, buffers, 0) for buffers in landed]
            waits += [post(owner.send, sent, 0) for sent in batches]
            assert not any(await asyncio.gather(*waits))
        for sent, buffers in zip(batches, landed, strict=True):
            for message, buffer in zip(sent, buffers, strict=True):
                assert np.array_equal(buffer[:-9], message) and not buffer[-9:].any()

    run(scenario, pool, tls)


def test_pages_from_the_pools_file_stay_in_use_until_they_are_acknowledged(pool):
    async def scenario(owner, connection):
        copied, lent = (post(owner.send, [pool.memory[:size]], 0) for size in (100, 300_000))
        assert await copied is None
        unread_bytes = 2 * 16 + 100 + 300_000
        while unread_bytes:
            unread_bytes -= len(await asyncio.get_running_loop().sock_recv(connection, unread_bytes))
        await turns()
        assert not lent.done()
        connection.send(bytes(8))
        assert await lent is None

    run(scenario, pool)


def test_pages_that_were_reused_after_a_reset_never_count_as_received(pool):
    """On one machine, the reader's socket refers to the owner's very pages."""

    async def scenario(owner, connection):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        sending = post(owner.send, [pool.memory[:40_000]], 0)
        await turns()
        owner.close()
        assert await sending == "the endpoint is closed"
        pool.memory[:] = 7
        landed = np.zeros(40_000, np.uint8)
        reader = TcpEndpoint(connection, None)
        assert "TCP" in await post(reader.receive, [landed], 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvrouterd.transport.tcp.frames._MAX_COPIED_FRAME_BYTES", 0)
        run(scenario, pool)


def test_acknowledgements_pass_pulls_that_nobody_waits_for_yet(pool):
    async def scenario(owner, connection):
        with contextlib.closing(TcpEndpoint(connection, None)) as reader:
            for number in range(3):
                await post(reader.send, [np.full(5000, number, np.uint8)], 0)
            receiving = post(reader.receive, [np.zeros(MIB, np.uint8)], 0)
            assert await asyncio.gather(post(owner.send, [pool.memory[:MIB]], 0), receiving) == [None] * 2
            for number in range(3):
                assert await post(owner.receive, [pull := np.full(5000, 9, np.uint8)], 0) is None
                assert (pull == number).all()

    run(scenario, pool)


def test_nothing_lands_after_a_close(pool):
    async def scenario(owner, connection):
        reader, landed = TcpEndpoint(connection, None), np.zeros(8 * MIB, np.uint8)
        receiving, sending = post(reader.receive, [landed], 0), post(owner.send, [pool.memory], 0)
        while not reader.progressed_at_s:
            await asyncio.sleep(0)
        reader.close()
        at_close = landed.copy()
        assert not receiving.done() and await receiving == "the endpoint is closed"
        assert "TCP" in await sending
        assert np.array_equal(landed, at_close) and not landed[-MIB:].any()
        assert await post(reader.receive, [landed], 0) == await post(reader.send, [landed], 0)

    run(scenario, pool)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<IIQ", 1, 0, 101), "101 bytes for a buffer of 100"),
        (struct.pack("<IIQQ", 2, 0, 1, 1), "2 messages for 1 buffers"),
        (struct.pack("<II", 1 << 30, 0), "a frame of 1073741824 messages"),
        (struct.pack("<II", 0, 0), "acknowledged a frame that was not sent"),
    ],
)
def test_a_bad_frame_ends_the_link_and_writes_nothing(data, cause):
    async def scenario(owner, connection):
        receiving = post(owner.receive, [buffer := np.zeros(100, np.uint8)], 0)
        connection.send(data + b"\xff" * 200)
        assert cause in await receiving and not buffer.any()

    run(scenario)


@pytest.mark.parametrize("frames", [struct.pack("<IIQ", 1, 0, 1 << 40), struct.pack("<IIQ", 1, 0, 0) * 20])
def test_frames_that_nobody_asked_for_take_bounded_memory(pool, monkeypatch, frames):
    monkeypatch.setattr(endpoint, "_MAX_EARLY_BYTES", 4096)

    async def scenario(owner, connection):
        connection.send(frames)
        assert "that nobody asked for" in await post(owner.send, [pool.memory], 0)

    run(scenario, pool)


def test_a_tensor_receives_by_way_of_host_memory(pool):
    import torch

    async def scenario(owner, connection):
        with contextlib.closing(TcpEndpoint(connection, None)) as reader:
            buffers = [memoryview(bytearray(8)), torch.zeros(MIB, dtype=torch.uint8)]
            receiving = post(reader.receive, buffers, 0)
            await post(owner.send, [memoryview(b"answer"), pool.memory[:MIB]], 0)
            assert await receiving is None
            assert buffers[0] == b"answer\0\0" and np.array_equal(buffers[1].numpy(), pool.memory[:MIB])

    run(scenario, pool)


def test_a_key_admits_one_connection_and_strangers_cannot_crowd_it_out(monkeypatch):
    monkeypatch.setattr(connections, "_MAX_UNADMITTED", 4)

    async def main():
        descriptors = len(os.listdir("/proc/self/fd"))
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(contextlib.closing(Listener("127.0.0.1", 0, None)))
            key, arrival = stack.enter_context(listener.expecting())
            for _ in range(20):
                stack.enter_context(socket.create_connection(("127.0.0.1", listener.port)))
            with pytest.raises(TransportError, match=f"its port {listener.port} did not admit"):
                await dial("127.0.0.1", listener.port, bytes(32), None)
            assert not arrival.done() and len(listener._admitting) <= 4
            stack.enter_context(await dial("127.0.0.1", listener.port, key, None))
            assert arrival.done()
            with pytest.raises(TransportError):
                await dial("127.0.0.1", listener.port, key, None)
        await turns()
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    uvloop.run(main())


def test_an_intermediate_authority_is_enough(tmp_path):
    issue_certificates(tmp_path)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for rest in (
        "-subj /CN=fleet -keyout fleet.key -out fleet.crt -CA ca.crt -CAkey ca.key"
        " -addext keyUsage=keyCertSign",
        "-subj /CN=kvrouterd -keyout tls.key -out tls.crt -CA fleet.crt -CAkey fleet.key"
        " -addext basicConstraints=CA:false -addext subjectAltName=DNS:kvrouterd",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_ca": "fleet.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
    tls = certificates(Credentials(**{name: tmp_path / file for name, file in files.items()}))
    tls.server_context.verify_mode = ssl.CERT_REQUIRED

    async def scenario(owner, connection):
        assert owner.transports == "tcp+tls" and connection.getpeercert()

    run(scenario, tls=tls)


def test_either_wildcard_takes_both_kinds_of_address(monkeypatch):
    """It listens on loopback all the same."""
    asked, create_server = [], socket.create_server
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: True)
    monkeypatch.setattr(
        socket,
        "create_server",
        lambda where, **how: (
            asked.append((where[0], how["dualstack_ipv6"])) or create_server(("127.0.0.1", 0))
        ),
    )

    async def main():
        for host in ("0.0.0.0", "::", "127.0.0.1"):
            Listener(host, 0, None).close()

    uvloop.run(main())
    assert asked == [("::", True), ("::", True), ("127.0.0.1", False)]


def test_tls_refuses_another_authority_another_name_and_plain_text(tmp_path):
    ours, theirs = (certificates(Credentials(**issue_certificates(tmp_path / name))) for name in "ab")
    ours.server_context.verify_mode = ssl.CERT_REQUIRED
    without_certificate = ssl.create_default_context(cafile=tmp_path / "a/ca.crt")

    async def main():
        listener = Listener("127.0.0.1", 0, lambda: ours.server_context)
        with contextlib.closing(listener), listener.expecting() as (key, arrival):
            for tls in (
                (theirs.client_context, "kvrouterd"),
                (ours.client_context, "another"),
                (without_certificate, "kvrouterd"),
                None,
            ):
                with pytest.raises(TransportError):
                    await dial("127.0.0.1", listener.port, key, tls)
            assert not arrival.done()

    uvloop.run(main())
