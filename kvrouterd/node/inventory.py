"""Keeps the router's picture of this node true: a snapshot on each new stream, then changes."""

import asyncio
import contextlib
import logging
from itertools import count
from typing import Any

from kvrouterd.node.context import NodeContext
from kvrouterd.node.journal import REPORT_PAGES
from kvrouterd.serving.address import Address
from kvrouterd.serving.streams import (
    STREAM_ERRORS,
    StreamError,
    describe,
    open_channel,
    read,
    until_first_ends,
)
from kvrouterd_client._proto import router_pb2, router_pb2_grpc
from kvrouterd_client._wire import PROTOCOL_VERSION

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0
_ANSWER_TIMEOUT_S = 5.0
_MIN_HEARTBEAT_S = 0.05
# Spaces reports out, so that a burst of stores costs the router a few messages.
_REPORT_INTERVAL_S = 0.005


class InventoryReporter:
    def __init__(self, node: NodeContext, advertise: Address, router: Address) -> None:
        self._node, self._router = node, router
        self._identity = router_pb2.Node(incarnation=node.incarnation, address=str(advertise))
        self._retry_s = _FIRST_RETRY_S

    async def run(self) -> None:
        while True:
            try:
                async with open_channel(self._router) as channel:
                    await until_first_ends(
                        self._report(router_pb2_grpc.RouterServiceStub(channel).Inventory())
                    )
            except (*STREAM_ERRORS, TimeoutError) as error:
                if self._retry_s == _FIRST_RETRY_S:
                    log.warning("inventory is not reaching router %s: %s", self._router, describe(error))
            finally:
                self._node.journal.close()
                self._node.metrics.router_connected.set(0)
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)

    async def _report(self, call: Any) -> None:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            await call.write(
                router_pb2.InventoryRequest(node=self._identity, protocol_version=PROTOCOL_VERSION)
            )
            accepted = await read(call)
        log.info("reporting to router %s", self._router)
        self._retry_s = _FIRST_RETRY_S
        self._node.metrics.router_connected.set(1)
        self._node.metrics.inventory_snapshots.inc()
        heartbeat_s = max(accepted.heartbeat_ms / 1000, _MIN_HEARTBEAT_S)
        await until_first_ends(read(call), self._send_changes(call, heartbeat_s))

    async def _send_changes(self, call: Any, heartbeat_s: float) -> None:
        journal, store = self._node.journal, self._node.store
        journal.open()
        snapshot_row, snapshot_end = 0, len(store.table.state)
        for sequence in count(1):
            if snapshot_row < snapshot_end:
                # Through the journal, which orders each slice among the changes made meanwhile.
                for shelf, hashes in store.kept_in(snapshot_row, snapshot_row + REPORT_PAGES):
                    journal.record(shelf, hashes, True)
                snapshot_row += REPORT_PAGES
            elif not journal.pending_pages:
                await asyncio.sleep(_REPORT_INTERVAL_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(heartbeat_s):
                        await journal.changed.wait()
            if not journal.is_open:
                raise StreamError("the router fell too far behind")
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                await call.write(journal.take(sequence))
