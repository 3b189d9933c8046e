"""Puts the object store's parts together. Only a node with --object-store imports this, and its libraries."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.usage import quotas
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.objects.catalog import Catalog
from kvrouterd.node.objects.limits import Limits
from kvrouterd.node.objects.link import ObjectLink
from kvrouterd.node.objects.writer import Writer
from kvrouterd.pools.objects.bucket import Bucket, BucketError
from kvrouterd.pools.objects.format import ROOT, Key, folder_of
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.serving.streams import StreamError
from kvrouterd_client._protocol.generated.control_pb2 import ClearRequest
from kvrouterd_client._protocol.identity import ShelfSpec

# A stop waits this long for the pages that have yet to be written.
_FLUSH_S = 5.0
_READ_THREADS = 4


class ObjectTier:
    """What the rest of the node uses of the object store."""

    def __init__(self, bucket: Bucket, catalog: Catalog, link: ObjectLink, writer: Writer) -> None:
        self.bucket = bucket
        self.catalog = catalog
        self.link = link
        self.writer = writer

    def failures(self) -> Iterator[str]:
        # Asking is a reason to look again, or a store that has recovered would stay a problem while idle.
        catalog = self.catalog
        if read_failure := catalog.failure or next(iter(catalog.unreadable.values()), ""):
            catalog.refresh_if_stale()
        return filter(None, (read_failure, self.writer.failure, catalog.delete_failure))

    def forget(self, request: ClearRequest) -> int:
        """Stops reading and writing a model's pages. Returns how many this node knew to be stored."""

        def is_cleared(spec: ShelfSpec) -> bool:
            names = spec.identity.get("model"), spec.identity.get("tenant", "")
            return names == (request.model, request.tenant) and spec.namespace.startswith(request.namespace)

        self.writer.cancel(is_cleared)
        pages = self.catalog.pages
        for name, stored in list(self.catalog.objects.items()):
            if stored.header and is_cleared(stored.header.spec):
                self.catalog.forget(name)
        return pages - self.catalog.pages

    async def delete(self, request: ClearRequest) -> None:
        """Call it once every node has forgotten the model. Raises StreamError if any object is left."""
        try:
            listing = await self.bucket.list(folder_of(request.model, request.tenant))
            keys = {each.name: Key.parse(each.name) for each in listing}
            await self.catalog.delete(
                [name for name, key in keys.items() if key and key.namespace.startswith(request.namespace)]
            )
        except BucketError as error:
            raise StreamError(f"the object store was not cleared: {error}") from None


@asynccontextmanager
async def open_object_tier(
    settings: NodeSettings, memory: Memory, metrics: NodeMetrics
) -> AsyncIterator[ObjectTier]:
    def quota_bytes() -> dict[str, int]:
        in_memory = {tenant: limit_bytes for tenant, (limit_bytes, _) in quotas(memory).items()}
        return in_memory | dict(settings.object_quota_bytes)

    async def tidy() -> None:
        await asyncio.to_thread(bucket.delete_abandoned_uploads, ROOT)

    bucket = Bucket(settings.object_store_url)
    catalog = Catalog(bucket, Limits(settings.object_store_bytes, settings.object_age_s, quota_bytes))
    with (
        ThreadPoolExecutor(_READ_THREADS, "kvrouterd-object-reads") as read_threads,
        ThreadPoolExecutor(1, "kvrouterd-object-writes") as write_thread,
    ):
        link = ObjectLink(bucket, catalog, read_threads, min(memory.host.capacity_bytes // 4, 512 << 20))
        writer = Writer(memory, metrics, bucket, catalog, write_thread, settings.object_bytes_per_s)
        catalog.refresh_if_stale()
        spawn(tidy())
        yield ObjectTier(bucket, catalog, link, writer)
        await writer.flush(_FLUSH_S)
