"""Asks the routers which nodes exist, and who holds a prompt's pages."""

import asyncio
import time
from collections.abc import Sequence

from kvrouterd.serving.address import Address
from kvrouterd.serving.query_stream import QueryStream
from kvrouterd.serving.recipes import PromptHashes
from kvrouterd.serving.routers import Routers
from kvrouterd.serving.streams import STREAM_ERRORS, StreamError, describe, open_channel
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.wire import MAX_REQUEST_PAGES, fill_hashes

POLL_S = 1.0
_LIST_TIMEOUT_S = 2.0
MATCH_TIMEOUT_S = 0.25
# A router that has missed a match is left alone this long, so that few requests wait for a frozen one.
_REST_S = 2.0
_MATCH_FAILURE_S = 10.0


class Index:
    """The routers, as one. A match goes to the first that is ready."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._routers = Routers(addresses)
        # What each router last listed, or else why it did not.
        self._listings: dict[Address, router_pb2.ListNodesResponse | str] = {}
        self._streams: dict[Address, QueryStream] = {}
        self._resting_until_s: dict[Address, float] = {}
        # Why the latest match failed, and when. Empty after one that has worked.
        self._match_failure = "", 0.0
        self.has_asked = asyncio.Event()

    @property
    def nodes(self) -> dict[str, router_pb2.Node]:
        listings = (each for each in self._listings.values() if not isinstance(each, str))
        return {node.address: node for listing in listings for node in listing.nodes}

    @property
    def failure(self) -> str:
        """Empty while any router answers."""
        if not self._routers.given:
            return "there is no --router"
        if not all(isinstance(each, str) for each in self._listings.values()):
            return ""
        causes = [f"router {address}: {cause}" for address, cause in self._listings.items()]
        causes += [f"router {name}: the name does not resolve" for name in self._routers.unresolved]
        return "; ".join(causes) or "no router has answered yet"

    @property
    def match_failure(self) -> str:
        """A router may list its nodes, and yet be too slow to match."""
        cause, at_s = self._match_failure
        return cause if time.monotonic() - at_s < _MATCH_FAILURE_S else ""

    async def run(self) -> None:
        if not self._routers.given:
            self.has_asked.set()
        await self._routers.follow(self._follow)

    async def match(self, report: EngineReport, hashes: PromptHashes) -> router_pb2.Prefixes | None:
        """None if no router answers in time."""
        prompt = router_pb2.Prompt(
            model=report.model, tenant=report.tenant, page_tokens=report.recipe.page_tokens
        )
        fill_hashes(prompt.hashes, hashes.pages[:MAX_REQUEST_PAGES])
        if hashes.events:
            fill_hashes(prompt.event_hashes, hashes.events[:MAX_REQUEST_PAGES])
        deadline_s = time.monotonic() + MATCH_TIMEOUT_S
        for router in self._usable():
            try:
                answer: router_pb2.Prefixes = await self._stream(router).ask(
                    prompt, deadline_s - time.monotonic()
                )
                self._match_failure = "", 0.0
                return answer
            except (TimeoutError, StreamError) as error:
                self._match_failure = f"router {router} did not match: {describe(error)}", time.monotonic()
                self._resting_until_s[router] = time.monotonic() + _REST_S
            if time.monotonic() > deadline_s:
                break
        return None

    def _usable(self) -> list[Address]:
        now_s = time.monotonic()
        warming_up = {
            router: listing.warming_up
            for router, listing in self._listings.items()
            if not isinstance(listing, str) and now_s > self._resting_until_s.get(router, 0)
        }
        return sorted(warming_up, key=warming_up.__getitem__)

    def _stream(self, router: Address) -> QueryStream:
        if router not in self._streams or self._streams[router].failure:
            self._streams[router] = QueryStream(
                router,
                lambda channel: router_pb2_grpc.RouterServiceStub(channel).Match(),
                router_pb2.MatchRequest,
                configured=True,
            )
        return self._streams[router]

    async def _follow(self, router: Address) -> None:
        try:
            while True:
                try:
                    await self._keep_listing(router)
                except STREAM_ERRORS as error:
                    self._listings[router] = describe(error)
                    self._close_stream(router)
                    self.has_asked.set()
                await asyncio.sleep(POLL_S / 2)
        finally:
            self._listings.pop(router, None)
            self._resting_until_s.pop(router, None)
            self._close_stream(router)

    async def _keep_listing(self, router: Address) -> None:
        async with open_channel(router, configured=True) as channel:
            stub = router_pb2_grpc.RouterServiceStub(channel)
            while True:
                self._listings[router] = await stub.ListNodes(
                    router_pb2.ListNodesRequest(), timeout=_LIST_TIMEOUT_S
                )
                self._stream(router)  # So that no request waits for it to open.
                self.has_asked.set()
                await asyncio.sleep(POLL_S)

    def _close_stream(self, router: Address) -> None:
        if stream := self._streams.pop(router, None):
            stream.fail("the router has gone")
