"""An event loop on a virtual clock, and gRPC streams over a network that misbehaves by a seed."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import grpc

from kvrouterd.serving.streams import StreamError

LATENCY_S = 0.001


class VirtualLoop(asyncio.BaseEventLoop):
    """In place of sleeping, it jumps to its next timer."""

    def __init__(self):
        super().__init__()
        self._now_s, self._selector = 0.0, self

    def time(self):
        return self._now_s

    def select(self, timeout_s):
        assert timeout_s is not None, "everything is waiting, and no timer is left"
        self._now_s += timeout_s

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass


class Network:
    """gRPC never loses or repeats a message within a stream. This does, to reach the checks for it."""

    def __init__(self, random):
        self.is_faulty, self.faults, self.trace = True, Counter(), []
        self.servers = {}
        self._random = random

    def send(self, end, message):
        loop, random = asyncio.get_running_loop(), self._random
        faults = random.choices([None, "drop", "duplicate", "delay", "overtake"], [80, 3, 3, 12, 2])
        fault = faults[0] if self.is_faulty else None
        self.faults[fault] += 1
        self.trace.append((loop.time(), fault, str(message.ByteSize()) if message else "end"))
        delay_s = random.uniform(0, 3) if fault in ("delay", "overtake") else LATENCY_S
        due_s = max(loop.time() + delay_s, end.busy_until_s + 1e-6)
        if fault != "overtake":
            end.busy_until_s = due_s
        for _ in range({"drop": 0, "duplicate": 2}.get(fault, 1)):
            loop.call_at(due_s, end.inbox.put_nowait, message)

    @asynccontextmanager
    async def channel(self, address, **_):
        """Takes the place of `open_channel`."""
        if not (server := self.servers.get(str(address))):
            raise StreamError("connection refused")
        near, far = End(self), End(self)
        near.other, far.other = far, near
        server.accept(far)
        try:
            yield _Channel(near)
        finally:
            near.close()


class End:
    """One end of a stream: a call to its client, and a context to its server."""

    def __init__(self, network):
        self.inbox, self.busy_until_s, self.written = asyncio.Queue(), 0.0, []
        self.is_broken = False
        self._network = network

    async def read(self):
        return await self.inbox.get()

    async def write(self, message):
        self.written.append(message)
        self._network.send(self.other, message)

    def close(self):
        if not self.is_broken:
            self.is_broken = True
            self._network.send(self.other, grpc.aio.EOF)
            # If that is lost, keepalive finds out.
            asyncio.get_running_loop().call_later(7.5, self.other.inbox.put_nowait, grpc.aio.EOF)

    async def abort(self, _, cause):
        raise grpc.aio.AbortError(cause)

    def peer(self):
        return "a simulated node"

    def set_code(self, _):
        pass

    set_details = set_code


class _Channel:
    def __init__(self, end):
        self.stream_stream = self.unary_unary = lambda *_, **__: lambda: end
