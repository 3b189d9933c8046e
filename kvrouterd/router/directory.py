"""Where a router keeps what the nodes report: the contract, and the default, which is its own memory."""

import asyncio
import math
import secrets
from collections.abc import Iterable
from typing import Protocol

from kvrouterd.router.index import Index
from kvrouterd.router.matches import Matches
from kvrouterd.router.roster import Member, Roster, StaleInventoryError
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.wire import Digests, unpack_digests

# Applied between two turns of the event loop, so that a snapshot does not hold up queries.
SLICE_KEYS = 1024
# The turns that a query takes from gRPC's read to its write.
_QUERY_TURNS = 6


class DirectoryUnavailableError(Exception):
    """The index's server did not answer."""


class Directory(Protocol):
    """Any method may raise DirectoryUnavailableError."""

    # Equal for routers that share one index. A node feeds only one of those at a time.
    index_id: bytes

    async def join(self, member: Member) -> None:
        """Starts a node's inventory from nothing. It replaces any other at the same address."""

    async def apply(self, member: Member, report: router_pb2.InventoryRequest) -> None:
        """Raises StaleInventoryError if the member has been replaced, or its pages lost."""

    async def leave(self, member: Member) -> None: ...

    async def roster(self) -> Roster: ...

    async def match(self, keys: Digests, lengths: Iterable[int]) -> list[Matches]:
        """Answers the queries of those lengths that `keys` is made of. It may name holders that have left."""


def note_report(roster: Roster, member: Member, report: router_pb2.InventoryRequest) -> None:
    """Takes in all but the page changes."""
    if member not in roster:
        raise StaleInventoryError("a newer stream has replaced this one")
    if not (math.isfinite(report.load) and report.load >= 0):
        raise ValueError(f"a load must be a number of at least 0, not {report.load}")
    member.load = report.load
    member.engines_are_down = report.engines_are_down
    for namespace in report.namespaces:
        roster.add_namespace(member, dict(namespace.fields))


class MemoryDirectory:
    def __init__(self) -> None:
        self.index_id = secrets.token_bytes(16)
        self.index = Index()
        self._roster = Roster()
        self._sweeper: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._is_flush_due = False

    async def join(self, member: Member) -> None:
        if earlier := self._roster.members.get(member.address):
            # The first report of a run that has died may come in after its successor's.
            if earlier.arrival > member.arrival:
                raise StaleInventoryError("a newer stream has replaced this one")
            await self.leave(earlier)
        self._roster.members[member.address] = member

    async def apply(self, member: Member, report: router_pb2.InventoryRequest) -> None:
        note_report(self._roster, member, report)
        work = 0
        for change in report.changes:
            kind, keys = member.kind_of(change), unpack_digests(change.added or change.removed)
            for start in range(0, len(keys), SLICE_KEYS):
                part = keys[start : start + SLICE_KEYS]
                # A change costs about as much as 16 keys do.
                if (work := work + 16 + len(part)) > SLICE_KEYS:
                    work = len(part)
                    # One slice at a time, however many nodes are sending snapshots.
                    async with self._turn:
                        for _ in range(_QUERY_TURNS):
                            await asyncio.sleep(0)
                    if member not in self._roster:
                        raise StaleInventoryError("a newer stream has replaced this one")
                if kind not in member.holders:
                    self._roster.add_holder(member, kind, self.index.add_holder())
                apply = self.index.add if change.HasField("added") else self.index.remove
                apply(member.holders[kind], part)
        # The reports of one turn of the event loop make a batch, and a later query finds it done.
        if work and not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    async def leave(self, member: Member) -> None:
        if member in self._roster:
            self._roster.remove(member)
            for holder in member.holders.values():
                self.index.drop_holder(holder)
            if not self._sweeper or self._sweeper.done():
                self._sweeper = spawn(self._sweep())

    async def roster(self) -> Roster:
        return self._roster

    async def match(self, keys: Digests, lengths: Iterable[int]) -> list[Matches]:
        return self.index.match(keys, lengths)

    def _flush(self) -> None:
        self._is_flush_due = False
        self.index.flush()

    async def _sweep(self) -> None:
        while self.index.sweep():
            await asyncio.sleep(0.001)
