"""This node's picture of the object store, which lookups read without waiting."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvrouterd.node.objects.limits import Limits
from kvrouterd.node.routing.owners import OBJECT_STORE, OBJECT_STORE_STEPS, Owner
from kvrouterd.pools.objects.bucket import Bucket, BucketError, Listed, MissingObjectError
from kvrouterd.pools.objects.format import ROOT, Header, Key
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.identity import ShelfSpec

log = logging.getLogger(__name__)

Item = TypeVar("Item")

# A miss has the store listed again after this long, or after so many times as long as the last listing took.
_STALE_S = 5.0
_STALE_FACTOR = 50
_CALLS_AT_ONCE = 16
# Bounds the memory, at about 200 bytes a page. The oldest objects are left out.
_MAX_PAGES = 1 << 20


@dataclass(eq=False, slots=True)
class StoredObject:
    listed: Listed
    # None if it is damaged.
    header: Header | None
    added_s: float


class Catalog:
    """It lists the store at the start, then only after a miss or a write. An idle node makes no call."""

    def __init__(self, bucket: Bucket, limits: Limits) -> None:
        self.objects: dict[str, StoredObject] = {}
        # Why the store is not being read. Only a listing that succeeds clears it.
        self.failure = ""
        self.delete_failure = ""
        # By name, why an object's header could not be read. The others are served all the same.
        self.unreadable: dict[str, str] = {}
        self._bucket = bucket
        self._limits = limits
        # By shelf id and page hash: the object, and the page's number in it.
        self._pages: dict[bytes, dict[bytes, tuple[StoredObject, int]]] = {}
        # By namespace and shelf id.
        self._specs: dict[bytes, dict[bytes, ShelfSpec]] = {}
        self._stale_at_s = 0.0
        self._refreshing: asyncio.Task[None] | None = None

    @property
    def pages(self) -> int:
        return sum(map(len, self._pages.values()))

    def specs(self) -> Iterator[ShelfSpec]:
        return (spec for of_namespace in self._specs.values() for spec in of_namespace.values())

    def find(self, shelf_id: bytes, page_hash: bytes) -> tuple[StoredObject, int] | None:
        return self._pages[shelf_id].get(page_hash) if shelf_id in self._pages else None

    def owners(self, spec: ShelfSpec, hashes: Sequence[bytes]) -> list[Owner]:
        """The store as the owner of each shard that it has. Ask it only for pages that this node lacks."""
        owners = []
        for other in self._specs.get(spec.namespace, {}).values() if not self.failure else ():
            holds = np.fromiter(map(self._pages[other.id].__contains__, hashes), np.bool_, len(hashes))
            if holds.any():
                owners.append(Owner(OBJECT_STORE, self._bucket.url, other.shard, holds, OBJECT_STORE_STEPS))
        if not any(owner.holds.all() for owner in owners):
            self.refresh_if_stale()
        return owners

    def refresh_if_stale(self) -> asyncio.Task[None] | None:
        """Returns the listing that is under way, if one is."""
        if not self._refreshing and time.monotonic() >= self._stale_at_s:
            self._refreshing = spawn(self._refresh())
        return self._refreshing

    def fail(self, cause: str) -> None:
        """Lookups miss for a while, so that engines do not keep waiting for a store that is unwell."""
        if not self.failure:
            log.warning("the object store is not being read: %s", cause)
        self.failure = cause
        self._stale_at_s = time.monotonic() + _STALE_S

    def add(self, listed: Listed, header: Header | None) -> None:
        stored = self.objects[listed.name] = StoredObject(listed, header, time.monotonic())
        if header:
            # One spec for a shelf, since each holds a copy of its identity.
            spec = header.spec = self._specs.setdefault(header.spec.namespace, {}).setdefault(
                header.spec.id, header.spec
            )
            pages = self._pages.setdefault(spec.id, {})
            for number, page_hash in enumerate(header.hashes):
                # The newer copy, since the older is deleted first.
                if (
                    page_hash not in pages
                    or pages[page_hash][0].listed.written_unix_s <= listed.written_unix_s
                ):
                    pages[page_hash] = stored, number

    def forget(self, name: str) -> None:
        if not (stored := self.objects.pop(name, None)) or not stored.header:
            return
        spec = stored.header.spec
        pages = self._pages.get(spec.id, {})
        for page_hash in stored.header.hashes:
            if page_hash in pages and pages[page_hash][0] is stored:
                del pages[page_hash]
        if not pages and spec.id in self._pages:
            del self._pages[spec.id], self._specs[spec.namespace][spec.id]
            if not self._specs[spec.namespace]:
                del self._specs[spec.namespace]

    async def delete(self, names: Sequence[str]) -> None:
        """Raises BucketError if any is left."""
        for name in names:
            self.forget(name)
        await _for_each(names, self._bucket.delete)

    async def enforce_limits(self, listing: Sequence[Listed] | None = None) -> set[str]:
        """Returns the objects that were over a limit. A node that may not delete still leaves them unread."""
        listing = [each.listed for each in self.objects.values()] if listing is None else listing
        excess = await self._limits.excess(listing, time.time())
        try:
            await self.delete(excess)
            self.delete_failure = ""
        except BucketError as error:
            self.delete_failure = str(error)
        return set(excess)

    async def _refresh(self) -> None:
        started_s, rest_s = time.monotonic(), _STALE_S
        try:
            listing = await self._bucket.list(ROOT)
            rest_s = max(_STALE_S, _STALE_FACTOR * (time.monotonic() - started_s))
            for name in self.objects.keys() - {each.name for each in listing}:
                # Otherwise this node wrote it during the listing.
                if self.objects[name].added_s < started_s:
                    self.forget(name)
            excess = await self.enforce_limits(listing)
            new = [each for each in listing if each.name not in self.objects and each.name not in excess]
            self.unreadable = {
                each.name: self.unreadable[each.name] for each in new if each.name in self.unreadable
            }
            new.sort(key=lambda each: (each.name in self.unreadable, -each.written_unix_s))
            with suppress(BucketError):
                await _for_each(new, self._read_header)
            if self.failure:
                log.info("the object store is being read again")
            self.failure = ""
        except BucketError as error:
            self.fail(str(error))
        finally:
            self._stale_at_s, self._refreshing = time.monotonic() + rest_s, None

    async def _read_header(self, listed: Listed) -> None:
        if self.pages >= _MAX_PAGES or not (key := Key.parse(listed.name)):
            return
        try:
            if not 0 < key.header_bytes < listed.size_bytes:
                raise ValueError("it is cut short")
            header = Header.parse((await self._bucket.read(listed.name, 0, key.header_bytes)).tobytes())
            if header.size_bytes + header.chunk_bytes.sum() != listed.size_bytes:
                raise ValueError("it is not as long as its header says")
            self.add(listed, header)
        except MissingObjectError:
            pass
        except ValueError as error:
            log.warning("object %s is ignored: %s", listed.name, error)
            self.add(listed, None)
        except BucketError as error:
            if not self.unreadable:
                log.warning("object %s is left out for now: %s", listed.name, error)
            self.unreadable[listed.name] = str(error)
            raise
        self.unreadable.pop(listed.name, None)


async def _for_each(items: Sequence[Item], call: Callable[[Item], Awaitable[None]]) -> None:
    """In order, several at a time. Each error ends one of the callers, so a failing store gets few calls."""
    waiting = iter(items)
    errors: list[BucketError] = []

    async def work() -> None:
        try:
            for item in waiting:
                await call(item)
        except BucketError as error:
            errors.append(error)

    await asyncio.gather(*(work() for _ in items[:_CALLS_AT_ONCE]))
    if errors:
        raise errors[0]
