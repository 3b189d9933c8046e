"""What surrounds a real load in the simulation: its receiver, the wire, and the answers about owners."""

import asyncio
from collections import deque

from kvrouterd.node.load.driver import Load, Receiver
from kvrouterd.node.peers.packing import PackingBuffers
from kvrouterd.node.peers.reply import Reply
from kvrouterd.node.routing.locator import Located
from kvrouterd.node.routing.owners import Owner
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.wire import join_hashes, leading_true, split_hashes, unpack_integers

# What the wire writes in place of a page that it corrupts.
DAMAGED = b"\xee" * 8
STALL_S, GRACE_S = 2.0, 1.0


def watching_states(machine_type, seen):
    class Watched(machine_type):
        def step(self, event, now_s):
            instructions = super().step(event, now_s)
            seen[self.state.name] += 1
            self.steps = getattr(self, "steps", 0) + 1
            assert self.steps < 2000, "a load is spinning"
            return instructions

    return Watched


class Locator:
    """It answers from the other nodes' directories, and is then out of date by the time it is heard."""

    def __init__(self, world, node):
        self._world, self._node, self.recent = world, node, self

    def guess(self, spec, hashes):
        return self._owners(spec, hashes)[:1] if self._world.random.random() < 0.3 else []

    async def locate(self, spec, hashes, *_):
        owners, random = self._owners(spec, hashes), self._world.random
        await asyncio.sleep(random.choice([0.001, 0.001, 0.3]))
        return Located(owners) if random.random() < 0.95 else Located(failure="the router is down")

    def _owners(self, spec, hashes):
        return [
            Owner(
                node.identity.incarnation,
                address,
                spec.shard,
                node.memory.shelves.of_spec(spec).find(hashes) >= 0,
                0,
            )
            for address, node in self._world.nodes.items()
            if node is not self._node
        ]


class Link:
    """Takes the place of `LinkToOwner`. It answers pulls in order, or stalls, breaks, or corrupts a page."""

    transports = "simulated"

    def __init__(self, world, incarnation, address, is_express, on_end):
        self.incarnation, self.address, self.is_express = incarnation, address, is_express
        self.failure, self.in_flight_bytes = None, 0
        self._world, self._on_end, self._requests = world, on_end, deque()
        self._loop, self._quiet_since_s = asyncio.get_running_loop(), 0.0

    @property
    def quiet_s(self):
        return self._loop.time() - self._quiet_since_s

    def notify(self, _):
        pass

    def request(self, request):
        self._requests.append(request)
        self.in_flight_bytes += request.size_bytes
        if len(self._requests) == 1:
            self._serve_next()

    def fail(self, cause):
        if not self.failure:
            self.failure = cause
            self._on_end(self)

    def _serve_next(self):
        fault = self._world.random.choices([None, "stall", "break", "corrupt", "busy"], [70, 8, 4, 10, 8])[0]
        self._world.network.faults[f"link: {fault}"] += 1
        self._quiet_since_s = self._loop.time()
        self._loop.call_later(
            STALL_S if fault == "stall" else self._world.random.uniform(0, 0.05), self._answer, fault
        )

    def _answer(self, fault):
        owner, request = self._world.nodes[self.address], self._requests[0]
        if fault in ("stall", "break") or owner.identity.incarnation != self.incarnation:
            self.fail("the link broke")
        # A failed link's buffers may still be written until its requests are done.
        answer = self._fill(owner, request, fault)
        self._requests.popleft()
        self.in_flight_bytes -= request.size_bytes
        if self._requests:
            self._serve_next()
        request.on_done(None if self.failure else answer)

    def _fill(self, owner, request, fault):
        memory, pull = owner.memory, request.pull
        shelf = memory.shelves.by_id[pull.shelf_id]
        found = shelf.find_leading(split_hashes(pull.hashes))
        rows = found[: 0 if fault == "busy" else leading_true(~memory.on_disk(found))]
        memory.claim(rows)
        shelf = shelf.of_band(pull.band if pull.HasField("band") else None)
        reply = Reply(memory, PackingBuffers(), owner.metrics, shelf, rows, pull)
        reply.pack()
        for buffer, message in zip(request.buffers, reply.messages, strict=True):
            buffer[: len(message)] = message
        if fault == "corrupt":
            request.buffers[-1][:8] = list(DAMAGED)
        reply.release()
        reply.answer.is_busy = len(found) > 0 and not len(rows)
        return reply.answer


class Reader:
    """Receives a load as a mapped client, a claim or a streamed session would, and checks all it is told."""

    def __init__(self, world, node, shelf, hashes):
        random = self._random = world.random
        self._memory, self._shelf, self._hashes, self._seen = node.memory, shelf, hashes, world.network.faults
        self._loop, self._is_closed, self._end = asyncio.get_running_loop(), False, None
        self._kind = random.choice(["mapped", "mapped", "streamed", "claim"])
        self._limit_bytes = 8 if self._kind == "streamed" else None
        self._held, self._unread, self._delivered, self._read = deque(), deque(), [0] * shelf.bands, 0
        timeout_s = random.choice([0.1, 1, 3])
        self._deadline_s = self._loop.time() + timeout_s
        self._failed_copies = node.memory.pools.failed_copies
        request = engine_pb2.Load(
            hashes=join_hashes(hashes),
            timeout_ms=int(1000 * timeout_s),
            keep=random.choice([None, True, False]),
            layerwise=self._kind != "claim" and random.random() < 0.4,
            linger=random.random() < 0.3,
            hold_ms=int(self._kind == "claim"),
        )
        self._load = Load(
            node.loads, shelf, request, Receiver(self._on_events, self._limit_bytes, self._kind == "streamed")
        )
        self._loop.call_at(self._deadline_s + GRACE_S, self._lapse)
        self._load.start()

    def audit(self):
        """A chunk's bytes must not change while it is held."""
        for chunk in self._held:
            self._first_damaged(chunk)

    def close(self, has_lapsed=False):
        if not self._is_closed:
            self._load.close(common_pb2.STATUS_CANCELLED, has_lapsed)
            self._is_closed = True
            self._held.clear()

    def _lapse(self):
        if not self._is_closed:
            assert self._end or self._kind == "streamed", "a load outlasted its deadline"
            self.close(has_lapsed=True)
            assert self._end, "a load never ended"

    def _on_events(self, events):
        for event in events:
            assert not self._is_closed and not self._end, "a load went on after its end"
            if event.HasField("end"):
                self._on_end(event.end)
            else:
                self._on_chunk(event.chunk)

    def _on_chunk(self, chunk):
        pages, bands = len(chunk.offsets) // 8, range(chunk.first_band, chunk.first_band + chunk.bands)
        assert chunk.first_page == self._delivered[chunk.first_band], "a chunk is out of order"
        assert pages == 1 or 8 * pages * chunk.bands <= (self._limit_bytes or 1 << 30), "a piece is too large"
        self._seen["mixed piece"] += bool(chunk.were_here)
        if chunk.source and bands.stop == self._shelf.bands:
            self._check_assembled(chunk.first_page, pages)
        for band in bands:
            self._delivered[band] += pages
        self._held.append(chunk)
        self._unread.append(chunk)
        self._loop.call_later(self._random.choice([0, 0.01, 0.01, 0.2, 2]), self._read_next)

    def _check_assembled(self, first_page, pages):
        """A page that is to be kept must be so by its last band, unless a copy failed or a band was here."""
        assembly = self._load._cache.assembly
        if assembly and self._memory.pools.failed_copies == self._failed_copies:
            for page in range(first_page, first_page + pages):
                if assembly._is_added[page, :-1].all() and assembly._bands_held[page] >= 0:
                    assert assembly._rows[page] < 0, "a page was delivered before it was kept"

    def _read_next(self):
        if self._is_closed:
            return
        chunk = self._unread.popleft()
        if (page := self._first_damaged(chunk)) is not None:
            self._load.report_corrupt(page)
            self.close()
            return
        if chunk.first_band + chunk.bands == self._shelf.bands:
            self._read += len(chunk.offsets) // 8
        if self._kind == "streamed":
            self._load.sent()
        if self._kind != "claim":
            self._held.popleft()
            self._load.release_oldest()

    def _on_end(self, end):
        self._end = end
        self._seen[common_pb2.Status.Name(end.status)] += 1
        assert self._kind == "streamed" or self._loop.time() < self._deadline_s + 0.01, "a load ended late"
        if end.status != common_pb2.STATUS_CORRUPT:
            delivered = self._read if self._kind == "streamed" else self._delivered[-1]
            assert end.pages == delivered, "an end names other pages than were delivered"
        assert end.status != common_pb2.STATUS_OK or end.pages == len(self._hashes), "a short load was ok"

    def _first_damaged(self, chunk):
        damaged = []
        for page, offset in enumerate(unpack_integers(chunk.offsets), chunk.first_page):
            for band in range(chunk.bands):
                found = self._memory.pools.view(offset + 8 * band, 8)
                assert found in (self._hashes[page], DAMAGED), "a load was given other bytes"
                damaged += [page] * (found == DAMAGED)
        return min(damaged, default=None)
