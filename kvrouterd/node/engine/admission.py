"""Bounds what one client's operations take, so that a greedy or stuck client leaves enough for the others."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrouterd.node.load.sources import SMALL_LOAD_BYTES
from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.wire import MAX_QUEUED_PAGES, MAX_TIMEOUT_S

# The parts of the host pool that one client's loads, and its stores, may hold. A lone one may take more.
_SHARES = {"load": 0.5, "store": 0.25}
# Of its timeout, so that the refusal arrives.
_PATIENCE = 0.9


class _Waiter(NamedTuple):
    """A command that waits for its client's share."""

    command: engine_pb2.Command
    size_bytes: int
    since_s: float
    timer: asyncio.TimerHandle


@dataclass
class _Share:
    """The part of the pool that one client's loads, or its stores, hold."""

    limit_bytes: int
    held_bytes: int = 0
    running: dict[int, int] = field(default_factory=dict)
    waiting: dict[int, _Waiter] = field(default_factory=dict)

    def fits(self, size_bytes: int) -> bool:
        return not self.held_bytes or self.held_bytes + size_bytes <= self.limit_bytes

    def take(self, operation: int, size_bytes: int) -> None:
        self.running[operation] = size_bytes
        self.held_bytes += size_bytes


class Admission:
    """A load or store past the client's share waits for the client's earlier ones, in order."""

    def __init__(
        self,
        memory: Memory,
        shelf_of: Callable[[int], Shelf],
        start: Callable[[engine_pb2.Command], None],
        refuse: Callable[[engine_pb2.Command, common_pb2.Status, str], None],
    ) -> None:
        self.waiting: dict[int, str] = {}  # The kind of each.
        self._window_bytes = memory.window_bytes
        self._shelf_of = shelf_of
        self._start = start
        self._refuse = refuse
        capacity_bytes = memory.host.capacity_bytes
        self._shares = {kind: _Share(int(part * capacity_bytes)) for kind, part in _SHARES.items()}
        self._pages_by_operation: dict[int, int] = {}
        self._pages = 0

    def submit(self, command: engine_pb2.Command) -> None:
        kind = str(command.WhichOneof("kind"))
        if kind not in ("lookup", *_SHARES):
            self._start(command)
            return
        request = getattr(command, kind)
        pages = len(request.hashes.joined) // max(1, request.hashes.hash_bytes)
        pages *= len(request.shelves) if kind == "lookup" else 1
        if self._pages + pages > MAX_QUEUED_PAGES:
            detail = f"a client may have {MAX_QUEUED_PAGES} pages in flight"
            self._refuse(command, common_pb2.STATUS_FULL, detail)
            return
        self._pages_by_operation[command.id] = pages
        self._pages += pages
        if not (size_bytes := self._pool_bytes(kind, request, pages)):
            self._start(command)
        elif (share := self._shares[kind]).fits(size_bytes) and (
            not share.waiting or _may_pass(kind, size_bytes, share)
        ):
            share.take(command.id, size_bytes)
            self._start(command)
        else:
            patience_s = _PATIENCE * min(request.timeout_ms / 1000, MAX_TIMEOUT_S)
            timer = asyncio.get_running_loop().call_later(patience_s, self._give_up, command)
            share.waiting[command.id] = _Waiter(command, size_bytes, time.monotonic(), timer)
            self.waiting[command.id] = kind

    def hurry(self, operation: int) -> None:
        """Starts one that is waiting, whatever the client holds."""
        kind = self.waiting[operation]
        command, size_bytes, since_s, _ = self._unqueue(operation)
        request = getattr(command, kind)
        request.timeout_ms = max(0, request.timeout_ms - int(1000 * (time.monotonic() - since_s)))
        self._shares[kind].take(operation, size_bytes)
        try:
            self._start(command)
        except ValueError as error:
            self._refuse(command, common_pb2.STATUS_INVALID, str(error))

    def end(self, operation: int) -> None:
        if operation in self.waiting:
            self._unqueue(operation)
        self._pages -= self._pages_by_operation.pop(operation, 0)
        for share in self._shares.values():
            share.held_bytes -= share.running.pop(operation, 0)
            if share.waiting:
                asyncio.get_running_loop().call_soon(self._advance, share)

    def close(self) -> None:
        for operation in list(self.waiting):
            self._unqueue(operation)

    def _pool_bytes(self, kind: str, request: engine_pb2.Load | engine_pb2.Store, pages: int) -> int:
        # Slots are the client's already. A claim is bounded where it is taken, and loads may depend on it.
        if kind == "lookup" or request.slots.allocation or getattr(request, "hold_ms", 0):
            return 0
        size_bytes = pages * self._shelf_of(request.shelf).page_bytes
        return min(size_bytes, self._window_bytes) if kind == "load" else size_bytes

    def _advance(self, share: _Share) -> None:
        """One to a turn of the event loop."""
        if (first := next(iter(share.waiting.values()), None)) and share.fits(first.size_bytes):
            self.hurry(first.command.id)
            asyncio.get_running_loop().call_soon(self._advance, share)

    def _give_up(self, command: engine_pb2.Command) -> None:
        kind = self.waiting[command.id]
        self.end(command.id)
        detail = f"this client's earlier {kind}s hold its share of the pool, {_SHARES[kind]:.0%}"
        self._refuse(command, common_pb2.STATUS_FULL, detail)

    def _unqueue(self, operation: int) -> _Waiter:
        waiter = self._shares[self.waiting.pop(operation)].waiting.pop(operation)
        waiter.timer.cancel()
        return waiter


def _may_pass(kind: str, size_bytes: int, share: _Share) -> bool:
    """A small load need not wait behind a bulk one, so long as the small ones alone could not keep it out."""
    first_bytes = next(iter(share.waiting.values())).size_bytes
    if kind != "load" or not size_bytes <= SMALL_LOAD_BYTES < first_bytes:
        return False
    small_bytes = sum(each for each in share.running.values() if each <= SMALL_LOAD_BYTES)
    return small_bytes + size_bytes + first_bytes <= share.limit_bytes
