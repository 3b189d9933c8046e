"""Three nodes and two routers in one thread. Only memory, time and the network are not the real ones.

A node has its real store, stores, loads, spilling, journals and inventory streams, and a router its real
service and index. A page's bytes are its hash, so a page in the wrong place shows.
"""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count
from random import Random
from random import seed as seed_globally
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import grpc
import numpy as np
from prometheus_client import CollectorRegistry

from kvrouterd.node.load.driver import Loads
from kvrouterd.node.load.finder import OwnerFinder
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.pending_store import PendingStore
from kvrouterd.node.peers.links import Links
from kvrouterd.node.peers.pulls import PullPlanner
from kvrouterd.node.routing import inventory
from kvrouterd.node.routing.journal import Journals
from kvrouterd.router.directory import MemoryDirectory
from kvrouterd.router.matches import by_holder
from kvrouterd.router.service import RouterService
from kvrouterd.serving import daemon
from kvrouterd.serving.address import Address
from kvrouterd.store.shelf import ABSENT
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import POOL_SHIFT, join_hashes, unpack_digests, unpack_integers
from tests.simulation.loads import DAMAGED, Link, Locator, Reader, watching_states
from tests.simulation.scheduler import Network, VirtualLoop

STEPS, EXPIRY_S, POOL_BYTES = 20, 10.0, 288
# An inventory stream whose end was lost is replaced within this long.
CONVERGENCE_S = 15
SPECS = [ShelfSpec({"model": "m"}, Shard(), (8,)), ShelfSpec({"model": "n"}, Shard(0, 1, 2), (8, 8))]
PROMPTS = [[bytes([1 + prompt, 1 + page] * 4) for page in range(8)] for prompt in range(6)]
KEYS = np.concatenate([spec.router_keys(prompt) for spec in SPECS for prompt in PROMPTS])


class Ignored:
    """Stands in for a node's metrics, which take longer to make than a run does."""

    def __getattr__(self, _):
        return self

    def __call__(self, *_):
        return self

    __getitem__ = __enter__ = __call__

    def __exit__(self, *_):
        pass

    def __iadd__(self, _):
        return self

    def __setitem__(self, *_):
        pass


class Pools:
    def __init__(self, random):
        self.host, self.devices, self.ledgers = SimpleNamespace(pages=np.zeros(POOL_BYTES, np.uint8)), [], {}
        self.disk = SimpleNamespace(capacity_bytes=POOL_BYTES, is_writable=True)
        self._memories, self._random = [self.host.pages, bytearray(POOL_BYTES)], random

    def view(self, offset, size_bytes):
        number, start = divmod(int(offset), 1 << POOL_SHIFT)
        return memoryview(self._memories[number])[start : start + size_bytes]

    def message(self, offset, size_bytes):
        return np.asarray(self.view(offset, size_bytes))

    failed_copies = 0

    def copy(self, targets, sources, size_bytes):
        for target, source in zip(targets, sources, strict=True):
            self.view(target, size_bytes)[:] = bytes(self.view(source, size_bytes))

    async def copy_on_thread(self, targets, sources, size_bytes):
        await asyncio.sleep(self._random.uniform(0, 0.5))
        self.copy(targets, sources, size_bytes)
        is_done = self._random.random() < 0.9
        self.failed_copies += not is_done
        return is_done


class Node:
    def __init__(self, world, address):
        self.identity = router_pb2.Node(incarnation=next(world.incarnations), address=address)
        self.metrics, journals = Ignored(), Journals()
        self.memory = memory = Memory(Pools(world.random), "lru", {}, journals.record)
        self.store, self._random, self._world = memory.store, world.random, world
        self._shelves = [memory.shelves.of_spec(spec) for spec in SPECS]
        self._stores, self._claims, self._readers = [], [], []
        pace = SimpleNamespace(message_bytes=16)
        links = Links(partial(Link, world), pace)
        finder = OwnerFinder(memory, Locator(world, self), links)
        self.loads = Loads(memory, links, PullPlanner(memory.pools, pace, False), finder, self.metrics)
        self.loads.machine_type = watching_states(Loads.machine_type, world.network.faults)
        no_engine_events = SimpleNamespace(caches=[])
        reporter = inventory.Inventory(memory, journals, self.metrics, self.identity, no_engine_events)
        self._tasks = [daemon.spawn(reporter.report_to(Address.parse(each))) for each in world.ROUTERS]

    def load(self):
        """Often several of one prompt, which then share their transfers and compete for space."""
        shelf, hashes = self._choose()
        for _ in range(self._random.randint(1, 3)):
            self._readers.append(Reader(self._world, self, shelf, hashes[: self._random.randint(1, 12)]))

    def cancel_load(self):
        if self._readers:
            self._random.choice(self._readers).close()

    def fill_pool(self):
        """As a store that claims all it can, and takes its time."""
        rows = self.memory.reserve(self._shelves[0], POOL_BYTES // 8, self.memory.host)
        asyncio.get_running_loop().call_later(self._random.uniform(0, 1), self.memory.release, rows)

    def load_scattered(self):
        """Every other page is here, and the rest are on another node."""
        hashes = self._random.choice(PROMPTS)
        for node, first in zip(
            [self, self._random.choice([*self._world.nodes.values()])], (1, 0), strict=True
        ):
            node.begin_store((node._shelves[0], hashes[first::2]))
            node.end_store()
        self._readers.append(Reader(self._world, self, self._shelves[0], hashes))

    def begin_store(self, chosen=None):
        shelf, hashes = chosen or self._choose()
        store = PendingStore(
            self.memory, self.metrics, shelf, engine_pb2.Store(hashes=join_hashes(hashes)), 2.0, None
        )
        reserved = store.reserved(0)
        unwritten = zip(unpack_integers(reserved.positions), unpack_integers(reserved.offsets), strict=True)
        self._stores.append((store, shelf, [(hashes[page], offset) for page, offset in unwritten]))

    def end_store(self):
        """As a client that may die after some of its pages."""
        if self._stores:
            store, shelf, pages = self._stores.pop(self._random.randrange(len(self._stores)))
            pages = pages[: self._random.randrange(3 * len(pages) + 1)]
            for page_hash, offset in pages:
                self.memory.pools.view(offset, shelf.page_bytes)[:] = page_hash * (shelf.page_bytes // 8)
            store.seal(bytes(8 * len(pages) * shelf.bands))
            store.close(common_pb2.STATUS_OK)

    def store_at_once(self):
        self.begin_store()
        self.end_store()

    def claim(self):
        shelf, hashes = self._choose()
        rows = shelf.find(hashes)
        rows = rows[rows != ABSENT]
        self.store.claim(rows := rows[self.memory.is_kept(rows)])
        self._claims.append((rows, self.store.table.offset[rows], self.store.table.page_hash[rows]))

    def release(self):
        if self._claims:
            self.memory.release(self._claims.pop(self._random.randrange(len(self._claims)))[0])

    def discard(self):
        shelf, hashes = self._choose()
        rows = shelf.find(hashes[-2:])
        self.store.drop(rows[rows != ABSENT])

    def finish_everything(self):
        while self._stores or self._claims:
            self.end_store()
            self.release()

    def kill(self):
        for task in self._tasks:
            task.cancel()
        for reader in self._readers:
            reader.close()

    def audit(self):
        self.store.audit()
        for reader in self._readers:
            reader.audit()
        table = self.store.table
        kept = table.state == State.KEPT
        for _, offsets, hashes in [(None, table.offset[kept], table.page_hash[kept]), *self._claims]:
            for offset, page_hash in zip(offsets, hashes, strict=True):
                assert self.memory.pools.view(offset, 8) in (page_hash, DAMAGED), "a page has other bytes"

    def holdings(self):
        return {
            (shelf.spec.shard, region.tier, key)
            for shelf, region, hashes in self.store.kept_in(0, 1 << 30)
            for key in shelf.spec.router_keys(hashes).tolist()
        }

    def _choose(self):
        random = self._random
        return random.choice(self._shelves), random.choice(PROMPTS[: random.choice([2, 6])])[
            : random.randint(1, 8)
        ]


class Router:
    def __init__(self):
        self.directory = MemoryDirectory()
        self._service = RouterService(self.directory, None, EXPIRY_S, CollectorRegistry())
        self._tasks, self._streams, self._members = [], [], {}

    def accept(self, end):
        async def serve():
            try:
                with suppress(grpc.aio.AbortError):
                    await self._service.Inventory(None, end)
            finally:
                end.close()

        self._streams.append(_Told(end.other))
        self._tasks.append(daemon.spawn(serve()))

    def kill(self):
        for task in self._tasks:
            task.cancel()

    async def picture(self):
        """What it would answer: by address, the run and its holdings."""
        roster = await self.directory.roster()
        picture = {address: (member.node.incarnation, set()) for address, member in roster.members.items()}
        for number, pages in by_holder((await self.directory.match(KEYS, [len(KEYS)]))[0]).items():
            holder = roster.holders[number]
            keys = (key for page, key in enumerate(KEYS.tolist()) if pages >> page & 1)
            picture[holder.member.address][1].update((holder.shard, holder.tier, key) for key in keys)
        return picture

    async def audit(self):
        picture = await self.picture()
        for address, (incarnation, holdings) in picture.items():
            assert incarnation >= self._members.get(address, 0), "an older run replaced a newer one"
            assert any(stream.once_said(incarnation, holdings) for stream in reversed(self._streams)), (
                "the router has a picture that its node never gave"
            )
        self._members = {address: incarnation for address, (incarnation, _) in picture.items()}


class _Told:
    """Every state that one stream has described, worked out with plain sets."""

    def __init__(self, end):
        self._reports, self._read, self._now, self._states = end.written, 0, frozenset(), {frozenset()}

    def once_said(self, incarnation, holdings):
        if not self._reports or self._reports[0].node.incarnation != incarnation:
            return False
        for change in (change for report in self._reports[self._read :] for change in report.changes):
            keys = unpack_digests(change.added or change.removed).tolist()
            entries = {(Shard.from_message(change.shard), change.tier, key) for key in keys}
            self._now = self._now | entries if change.added else self._now - entries
            self._states.add(self._now)
        self._read = len(self._reports)
        return frozenset(holdings) in self._states


class World:
    # Nothing listens at these, and nothing dials them.
    NODES, ROUTERS = ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:5"], ["127.0.0.1:3", "127.0.0.1:4"]
    ACTIONS: ClassVar = {
        Node.store_at_once: 8,
        Node.begin_store: 2,
        Node.end_store: 2,
        Node.load: 8,
        Node.load_scattered: 2,
        Node.cancel_load: 1,
        Node.fill_pool: 2,
        Node.claim: 3,
        Node.release: 2,
        Node.discard: 1,
        "restart a node": 5,
        "restart a router": 1,
    }

    def __init__(self, seed):
        self.random, self.incarnations = Random(seed), count(1)
        self.network = Network(self.random)
        self.nodes, self.routers = {}, self.network.servers

    async def run(self):
        self.routers.update((address, Router()) for address in self.ROUTERS)
        self.nodes.update((address, Node(self, address)) for address in self.NODES)
        for _ in range(STEPS):
            self._step()
            await asyncio.sleep(self.random.choice([0, 0.002, 0.02, 0.2, 1]))
            await self._audit()
        self.network.is_faulty = False
        self.routers.update((address, Router()) for address in self.ROUTERS if address not in self.routers)
        for node in self.nodes.values():
            node.finish_everything()
        await asyncio.sleep(CONVERGENCE_S)
        await self._audit()
        truth = {each: (node.identity.incarnation, node.holdings()) for each, node in self.nodes.items()}
        for router in self.routers.values():
            assert await router.picture() == truth, "the index has not converged"
            keys = {key for _, holdings in truth.values() for *_, key in holdings}
            assert router.directory.index.pages == len(keys), "the index has leaked pages"
        assert not any(node.store.claimed_pages for node in self.nodes.values()), "a claim has leaked"
        for memory in (node.memory for node in self.nodes.values()):
            assert not (memory.open_loads or memory.promised_bytes), "a load has not closed"
            assert not memory.store.transient_bytes, "a fetched page was neither kept nor freed"

    def _step(self):
        (action,) = self.random.choices(list(self.ACTIONS), list(self.ACTIONS.values()))
        address = self.random.choice(self.ROUTERS if action == "restart a router" else self.NODES)
        self.network.faults[getattr(action, "__name__", action)] += 1
        if action == "restart a node":
            self.nodes[address].kill()
            self.nodes[address] = Node(self, address)
        elif action != "restart a router":
            action(self.nodes[address])
        elif router := self.routers.pop(address, None):
            router.kill()
            asyncio.get_running_loop().call_later(self.random.uniform(0, 2), self._revive, address)

    def _revive(self, address):
        if address not in self.routers:
            self.routers[address] = Router()

    async def _audit(self):
        for node in self.nodes.values():
            node.audit()
        for router in list(self.routers.values()):
            await router.audit()


def simulate(seed):
    """Returns the network, with its record of what happened. Raises AssertionError if anything broke."""
    world, errors = World(seed), []
    seed_globally(seed)  # The order of equally good owners.

    async def run():
        asyncio.get_running_loop().set_exception_handler(
            lambda _, details: errors.append(details.get("exception", details))
        )
        async with daemon.background_tasks():
            await world.run()

    with (
        patch.object(inventory, "open_channel", world.network.channel),
        patch.object(daemon.log, "error", lambda _, exc_info: errors.append(exc_info)),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        try:
            runner.run(run())
        finally:
            assert not errors, f"a task failed: {errors[0]!r}"
    return world.network
