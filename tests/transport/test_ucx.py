import asyncio
import ctypes
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kvrouterd.errors import StartupError
from kvrouterd.transport import ucx, worker
from kvrouterd.transport.interface import TransportError
from tests.support import MIB, random_bytes, with_transport


def post(method, buffers, tag):
    done = asyncio.get_running_loop().create_future()
    method(buffers, tag, done.set_result)
    return done


def test_short_and_empty_messages_end_their_receives():
    async def scenario(transport):
        sent, landed = random_bytes(3, MIB), np.zeros((3, MIB), np.uint8)
        transport.register(landed)
        reader = transport.receiver.connect(transport.sender.address)
        owner = transport.sender.connect(transport.receiver.address)
        receiving = post(reader.receive, list(landed), 7)
        assert await post(owner.send, [sent[0], sent[1, :100], sent[2, :0]], 7) is None
        assert await receiving is None
        assert np.array_equal(landed.ravel()[: MIB + 100], sent.ravel()[: MIB + 100])
        assert not landed.ravel()[MIB + 100 :].any()
        reader.close()
        owner.close()

    with_transport(scenario)


def test_sends_past_the_window_follow_in_order_or_end_with_their_endpoint():
    async def scenario(transport):
        sent, landed = random_bytes(12, MIB), np.zeros((12, MIB), np.uint8)
        reader = transport.receiver.connect(transport.sender.address)
        owner = transport.sender.connect(transport.receiver.address)
        transport.pace.hurry()
        sends = [post(owner.send, list(sent[first : first + 4]), first) for first in (0, 4, 8)]
        assert owner._sending_bytes == transport.pace.tcp_window_bytes < sent.nbytes
        assert await asyncio.gather(post(reader.receive, list(landed), 0), *sends) == [None] * 4
        assert np.array_equal(landed, sent)
        sends = [post(owner.send, list(sent), first) for first in (100, 200)]
        owner.close()
        assert all(await asyncio.gather(*sends))
        reader.close()

    with_transport(scenario)


def test_readers_share_the_window_and_a_stuck_one_holds_up_no_other():
    async def scenario(transport):
        sent, window_bytes = random_bytes(24, MIB), transport.pace.tcp_window_bytes
        sender, receiver = transport.sender, transport.receiver
        links = [(sender.connect(receiver.address), receiver.connect(sender.address)) for _ in range(8)]
        sends = [post(owner.send, list(sent), 100 * n) for n, (owner, _) in enumerate(links)]
        assert links[-1][0]._sending_bytes == window_bytes // 8
        landed = np.zeros_like(sent)
        assert await asyncio.gather(post(links[-1][1].receive, list(landed), 700), sends[-1]) == [None] * 2
        assert np.array_equal(landed, sent)
        for owner, reader in links:
            owner.close()
            reader.close()
        await asyncio.gather(*sends)
        assert not sender.sending

    with_transport(scenario)


def test_closing_an_endpoint_ends_its_receives():
    async def scenario(transport):
        reader = transport.receiver.connect(transport.sender.address)
        receiving = post(reader.receive, [np.zeros(MIB, np.uint8)], 7)
        reader.close()
        assert "UCX" in await receiving

    with_transport(scenario)


def test_a_damaged_address_never_reaches_ucx():
    async def scenario(transport):
        for address in (b"", b"\xff" * 200, transport.sender.address[1:]):
            with pytest.raises(TransportError, match="damaged"):
                transport.receiver.connect(address)

    with_transport(scenario)


def test_idle_links_are_not_looked_at_in_every_progress(monkeypatch):
    looks, advance = [], worker.Endpoint.advance
    monkeypatch.setattr(worker.Endpoint, "advance", lambda *arguments: looks.append(1) or advance(*arguments))

    async def scenario(transport):
        reader = transport.receiver.connect(transport.sender.address)
        owner = transport.sender.connect(transport.receiver.address)
        buffers = np.zeros((500, 8), np.uint8)
        standing = [
            post(partial(owner.receive, is_standing=True), [each], tag) for tag, each in enumerate(buffers)
        ]
        transport.sender._progress()
        assert len(looks) == 500
        for _ in range(100):
            transport.sender._progress()
        assert len(looks) == 500
        await post(reader.send, [np.ones(8, np.uint8)], 321)
        assert await standing[321] is None and buffers[321].all()
        owner.close()
        await asyncio.gather(*standing)

    with_transport(scenario)


def test_a_buffer_that_ucxx_refuses_fails_its_batch():
    def refuse(_):
        raise ValueError("UCX is not configured with CUDA support")

    async def scenario(transport):
        owner = transport.sender.connect(transport.receiver.address)
        transport.sender.array = refuse
        assert "CUDA support" in await post(owner.send, [np.zeros(8, np.uint8)], 1)

    with_transport(scenario)


def test_a_gpu_pool_needs_ucxs_cuda_transport():
    async def scenario(transport):
        transport.resources = ["tcp/lo"]
        with pytest.raises(StartupError, match="needs UCX's cuda_copy transport, but UCX has only tcp/lo"):
            transport.require_cuda()
        transport.resources.append("cuda_copy/cuda")
        transport.require_cuda()

    with_transport(scenario)


@pytest.mark.parametrize(("ports", "rails"), [({}, "1"), ({"a:1": "ACTIVE", "b:1": "ACTIVE"}, "2")])
def test_ucxxs_defaults_for_rails_and_staging_are_replaced(monkeypatch, ports, rails):
    monkeypatch.setattr(ucx, "rdma_ports", lambda: ports)
    names = ("UCX_MAX_RNDV_RAILS", "UCX_RNDV_FRAG_MEM_TYPE")
    for name in names:
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)

    async def scenario(transport):
        assert [os.environ[name] for name in names] == [rails, "host"]

    with_transport(scenario)


@pytest.mark.parametrize("chosen", [None, "64K"])
def test_only_a_reader_that_takes_long_segments_is_sent_them(monkeypatch, chosen):
    sizes, start, getenv = {}, worker.Worker.__init__, ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p

    def noting_start(self, *arguments):
        sizes[self] = {getenv(f"UCX_TCP_{side}_SEG_SIZE".encode()).decode() for side in ("TX", "RX")}
        start(self, *arguments)

    monkeypatch.setattr(worker.Worker, "__init__", noting_start)
    for side in ("TX", "RX") if chosen else ():
        monkeypatch.setenv(f"UCX_TCP_{side}_SEG_SIZE", chosen)

    async def scenario(transport):
        assert transport.has_long_segments == (not chosen)
        assert sizes[transport.receiver] == sizes[transport.sender_for(False, True)] == {chosen or "1M"}
        for is_express in (False, True):
            assert sizes[transport.sender_for(is_express, False)] == {chosen or "256K"}

    with_transport(scenario)


def test_links_that_are_closed_midway_leave_no_sockets(monkeypatch):
    """UCX keeps some of them until their worker goes."""
    monkeypatch.setattr(worker, "_RETIREMENT_S", 0)

    async def scenario(transport):
        def open_files():
            """But for the keepalive timer that a worker starts at its first link."""
            return sum("timerfd" not in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())

        before, page = open_files(), np.zeros(1 << 20, np.uint8)
        for turns in range(24):
            sender, receiver = transport.sender, transport.receiver
            ends = [sender.connect(receiver.address), receiver.connect(sender.address)]
            ends[0].send([page], turns, lambda _: None)
            for end in ends[:: 1 if turns % 2 else -1]:
                for _ in range(turns // 2):
                    await asyncio.sleep(0)
                end.close()
            await asyncio.sleep(0.002)
        assert transport.sender and transport.receiver
        while open_files() > before:
            await asyncio.sleep(0.01)

    with_transport(scenario)


async def close_both_ends_with_bytes_unsent(transport):
    sender, receiver = transport.sender, transport.receiver
    owner, reader = sender.connect(receiver.address), receiver.connect(sender.address)
    page = np.zeros(64 << 10, np.uint8)
    for source, target in ((owner, reader), (reader, owner)):
        await asyncio.gather(post(source.send, [page], 1), post(target.receive, [page.copy()], 1))
    # Nothing is awaited from here on, so each end works only when told to, as across a partition.
    sending = post(owner.send, [page] * 1000, 2)
    owner.close()
    for _ in range(1000):
        receiver._worker.progress_once()
    reader.close()
    assert await sending
    await post(sender.connect(receiver.address).send, [page], 1)


def test_closing_both_ends_with_bytes_unsent_touches_no_freed_memory():
    """In a process whose allocator spoils what is freed, so that a use of it is a crash."""
    spoil = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}
    assert (
        subprocess.run([sys.executable, "-m", __name__], env=os.environ | spoil, timeout=60).returncode == 0
    )


if __name__ == "__main__":
    with_transport(close_both_ends_with_bytes_unsent)
