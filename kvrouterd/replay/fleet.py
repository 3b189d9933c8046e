"""A fleet in one process. Each request loads its prefix, and stores the pages that it had to compute."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvrouterd.replay.trace import Request
from kvrouterd.router.index import Index
from kvrouterd.router.matches import by_holder, leading_ones
from kvrouterd.router.roster import Member
from kvrouterd.router.scoring import Scorer
from kvrouterd.serving.weights import Weights
from kvrouterd.store.budgets import Region
from kvrouterd.store.policy import POLICIES, Lru
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import Integers, leading_true

_SPEC = ShelfSpec({"model": "replay"}, Shard(), (1,))


@dataclass
class Tally:
    pages: int = 0
    local_pages: int = 0
    remote_pages: int = 0
    # Of those two, the pages that were on a disk.
    disk_pages: int = 0
    object_store_pages: int = 0
    requests_by_node: list[int] = field(default_factory=list)

    @property
    def hit_rate(self) -> float:
        return (self.local_pages + self.remote_pages + self.object_store_pages) / self.pages


class _Node:
    def __init__(
        self, number: int, capacity_pages: int, disk_pages: int, index: Index | None, policy: type[Lru]
    ) -> None:
        self.member = Member(router_pb2.Node(incarnation=number + 1, address=f"node{number}:1"))
        self.shelf = Shelf(_SPEC)
        self.store = Store(
            capacity_pages, partial(self._announce, index, index.add_holder() if index else 0), policy=policy
        )
        self._disk = self.store.add_region(common_pb2.TIER_DISK, disk_pages) if disk_pages else None

    def use(self, hashes: list[bytes], positions: Integers, use: int) -> Integers:
        """Marks the pages that are here as used, and returns their rows, with ABSENT for the others."""
        rows = self.shelf.find([hashes[position] for position in positions.tolist()])
        self.store.policy.touch(rows[rows != ABSENT], use, positions[rows != ABSENT])
        return rows

    def put(self, hashes: list[bytes], positions: Integers, use: int) -> None:
        store = self.store
        self._spill(len(positions))
        rows = store.reserve(self.shelf, len(positions))
        positions = positions[: len(rows)]
        rows = store.seal(
            rows, [hashes[position] for position in positions.tolist()], np.zeros((len(rows), 1), np.uint64)
        )
        store.policy.touch(rows, use, positions)
        store.keep(rows)
        store.release(rows)

    def count_on_disk(self, rows: Integers) -> int:
        return (
            int(np.count_nonzero(self.store.table.offset[rows[rows != ABSENT]] >= self._disk.start))
            if self._disk
            else 0
        )

    def _spill(self, pages: int) -> None:
        """Moves the coldest pages to disk. A use renews their rank there, and does not bring them back."""
        store = self.store
        while self._disk and (short := pages - store.host.free_bytes) > 0:
            if not len(rows := store.host.order.victims(short, 0)):
                return
            store.claim(rows)
            copies = store.reserve(self.shelf, len(rows), self._disk, is_copy=True)
            store.relocate(rows[len(rows) - len(copies) :], copies)
            store.evict(rows)
            store.release(copies)
            store.release(rows)

    def _announce(
        self, index: Index | None, holder: int, shelf: Shelf, _: Region, rows: Integers, held: bool
    ) -> None:
        if index:
            keys = shelf.spec.router_keys(self.store.table.page_hash[rows].tolist())
            (index.add if held else index.remove)(holder, keys)


class Fleet:
    """Without `shared` there is no router, and each node has only its own pages."""

    def __init__(
        self,
        nodes: int,
        pages_per_node: int,
        shared: bool,
        weights: Weights | None,
        eviction: str = "lru",
        disk_pages: int = 0,
        object_store_pages: int = 0,
    ) -> None:
        """With `weights`, routing is cache-aware. Otherwise it is round-robin."""
        self._index = Index() if shared else None
        self._nodes = [
            _Node(number, pages_per_node, disk_pages, self._index, POLICIES[eviction])
            for number in range(nodes)
        ]
        self._number_by_member = {node.member: number for number, node in enumerate(self._nodes)}
        self._scorer = Scorer(weights) if weights else None
        self._served = 0
        self._object_store_pages = object_store_pages
        # The oldest comes first, and goes first.
        self._stored: OrderedDict[bytes, None] = OrderedDict()
        self.tally = Tally(requests_by_node=[0] * nodes)

    def serve(self, request: Request) -> None:
        hashes, nodes = request.hashes, self._nodes
        matches = self._match(hashes)
        number = self._served % len(nodes)
        if self._scorer:
            held = {nodes[holder].member: (0, pages, pages, 0) for holder, pages in matches.items()}
            number = self._number_by_member[
                self._scorer.choose(self._number_by_member, held, request.time_s).member
            ]
        node, positions = nodes[number], np.arange(len(hashes))
        use = node.store.policy.begin_use()
        rows = node.use(hashes, positions, use)
        missing = rows == ABSENT
        anywhere = 0
        for pages in matches.values():
            anywhere |= pages
        stored = (
            sum(1 << page for page, each in enumerate(hashes) if each in self._stored) if self._stored else 0
        )
        prefix = leading_ones(anywhere | stored) if self._index else leading_true(~missing)
        fetched = positions[:prefix][missing[:prefix]]
        from_peers = fetched[[bool(anywhere >> page & 1) for page in fetched.tolist()]] if stored else fetched
        self.tally.disk_pages += node.count_on_disk(rows[:prefix])
        self._read_from_owners(hashes, from_peers, matches)
        self._write_objects(hashes[:prefix])
        # As in a load with keep=None: fetched pages stay only where that displaces nothing better.
        store = node.store
        if len(fetched) > store.host.free_bytes and not store.is_worth_keeping(
            node.shelf, [hashes[page] for page in fetched.tolist()], use, store.host
        ):
            missing[:prefix] = False
        if missing.any():
            local = rows[rows != ABSENT]
            node.store.claim(local)
            node.put(hashes, positions[missing], use)
            node.store.release(local)
        self._served += 1
        self.tally.requests_by_node[number] += 1
        self.tally.pages += len(hashes)
        self.tally.local_pages += prefix - len(fetched)
        self.tally.remote_pages += len(from_peers)
        self.tally.object_store_pages += len(fetched) - len(from_peers)

    def _write_objects(self, reused: list[bytes]) -> None:
        if self._object_store_pages:
            self._stored.update((each, None) for each in reused if each not in self._stored)
            while len(self._stored) > self._object_store_pages:
                self._stored.popitem(last=False)

    def _match(self, hashes: list[bytes]) -> dict[int, int]:
        """Each node's pages, as bits. Of equally good owners, the one whose pages start first is read."""
        if not self._index:
            return {}
        matches = by_holder(self._index.match(_SPEC.router_keys(hashes), [len(hashes)])[0])
        return dict(sorted(matches.items(), key=lambda each: each[1] & -each[1]))

    def _read_from_owners(self, hashes: list[bytes], wanted: Integers, matches: dict[int, int]) -> None:
        while len(wanted):
            first = int(wanted[0])
            owner = self._nodes[max(matches, key=lambda holder: leading_ones(matches[holder] >> first))]
            rows = owner.use(hashes, wanted, owner.store.policy.begin_use())
            self.tally.disk_pages += owner.count_on_disk(rows)
            wanted = wanted[rows == ABSENT]
