"""The transport alone over verbs: what its workers pin, and when."""

import asyncio
import os
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from kvrouterd.transport import memlock, worker
from kvrouterd.transport.ucx import Transport, is_rdma
from tests.rdma.verbs import PORTS, TIMEOUT_S, received_packets
from tests.support import MIB, eventually, random_bytes

pytestmark = pytest.mark.rdma


def own_pinned_bytes():
    return int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def post(method, buffers, tag):
    done = asyncio.get_running_loop().create_future()
    method(buffers, tag, done.set_result)
    return done


def with_pool(scenario):
    async def run():
        pool = random_bytes(8, MIB)
        transport = Transport(loopback_only=False, pools_bytes=pool.nbytes)
        try:
            transport.register(pool)
            await asyncio.wait_for(scenario(transport, pool), TIMEOUT_S)
        finally:
            transport.close()

    # A transport leaves its variables in the environment, where later tests' nodes would find them.
    with patch.dict(os.environ):
        asyncio.run(run())


def link(transport):
    sender = transport.sender
    receiver = transport.receiver
    return sender.connect(receiver.address), receiver.connect(sender.address)


def test_no_link_waits_for_a_worker_to_start(monkeypatch):
    started = []
    start = worker.Worker.__init__
    monkeypatch.setattr(worker.Worker, "__init__", lambda *given: started.append(1) or start(*given))

    async def scenario(transport, pool):
        for turn in range(3):
            workers = len(started)
            owner, reader = link(transport)
            assert len(started) == workers
            ends = post(reader.receive, [pool[0]], turn), post(owner.send, [pool[1 + turn]], turn)
            assert await asyncio.gather(*ends) == [None, None] and np.array_equal(pool[0], pool[1 + turn])
            # Each turn but the first has used up both spares.
            while len(started) < workers + (2 if turn else 0):
                await asyncio.sleep(0.01)
            # Closing an endpoint that is alive retires its worker.
            owner.close()
            reader.close()
            transport._current["receiver"].is_tainted = True

    with_pool(scenario)


def test_a_message_that_lands_just_before_a_worker_sleeps_is_seen():
    async def scenario(transport, pool):
        owner, reader = link(transport)
        await asyncio.gather(post(reader.receive, [pool[0]], 0), post(owner.send, [pool[1]], 0))
        receiver = transport.receiver
        inner = receiver._worker
        receiving = post(reader.receive, [pool[0, :8]], 1)
        sends = []

        class SendsUnsignalled:
            def __getattr__(self, name):
                return getattr(inner, name)

            def arm(self):
                is_armed = inner.arm()
                if is_armed and not sends:
                    # No event will tell of this message, as none does of one that came before the arming.
                    receiver.loop.remove_reader(inner.epoll_file_descriptor)
                    packets = received_packets(PORTS[0])
                    sends.append(post(owner.send, [pool[1, 8:16]], 1))
                    # The message and its acknowledgement.
                    eventually(lambda: received_packets(PORTS[0]) >= packets + 2)
                return is_armed

        receiver._worker = SendsUnsignalled()
        assert await asyncio.wait_for(receiving, 5) is None
        assert np.array_equal(pool[0, :8], pool[1, 8:16])

    with_pool(scenario)


def test_short_and_empty_messages_end_their_receives():
    async def scenario(transport, pool):
        owner, reader = link(transport)
        pool[4:] = 0
        receiving = post(reader.receive, list(pool[4:]), 7)
        assert await post(owner.send, [pool[0, :100], pool[1, : MIB // 2], pool[2, :0], pool[3]], 7) is None
        assert await receiving is None
        for row, size_bytes in enumerate((100, MIB // 2, 0, MIB)):
            assert np.array_equal(pool[4 + row, :size_bytes], pool[row, :size_bytes])
            assert not pool[4 + row, size_bytes:].any()

    with_pool(scenario)


def test_closing_ends_messages_in_registered_memory():
    async def scenario(transport, pool):
        owner, reader = link(transport)
        await asyncio.gather(post(reader.receive, [pool[0]], 0), post(owner.send, [pool[1]], 0))
        unmatched = [post(owner.send, list(pool[:4]), 100), post(reader.receive, list(pool[4:]), 200)]
        owner.close()
        reader.close()
        assert all("UCX" in error for error in await asyncio.gather(*unmatched))

    with_pool(scenario)


def test_under_a_limit_a_flood_of_unread_messages_pins_no_more_than_was_counted(monkeypatch):
    monkeypatch.setattr(memlock, "limit_bytes", lambda: 1 << 40)

    async def scenario(transport, _):
        before = own_pinned_bytes()
        owner, reader = link(transport)
        sent = random_bytes(6000, 256)
        landed = np.zeros_like(sent)
        await asyncio.gather(post(reader.receive, [landed[0]], 1 << 20), post(owner.send, [sent[0]], 1 << 20))
        early = post(owner.send, list(sent[:1900]), 0)
        sending = post(owner.send, list(sent[1900:]), 1900)
        await early
        assert not (await asyncio.wait([sending], timeout=3))[0]
        resources = sum(map(is_rdma, transport.resources))
        assert own_pinned_bytes() - before < resources * memlock._WORKER_BYTES / 2
        assert await asyncio.gather(post(reader.receive, list(landed), 0), sending) == [None, None]
        assert np.array_equal(landed, sent)

    with_pool(scenario)
