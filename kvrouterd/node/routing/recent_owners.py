"""The router's latest answers, so that the load after a lookup need not ask again."""

import random
import time
from collections import OrderedDict

import numpy as np

from kvrouterd.node.routing.owners import Owner
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import leading_true

# Short, so that a nearer copy or a new replica is soon used.
_KEPT_S = 2.0
_MAX_PREFIXES = 4096
_MAX_OWNERS = 8

# A namespace, a shard and a page hash.
_Page = tuple[bytes, Shard, bytes]
# A distance, a random number that orders equals, an incarnation and an address.
_Source = tuple[int, float, int, str]


class RecentOwners:
    """The owners of recent prefixes.

    A prefix is known by its last page. A wrong guess costs a round trip before the router is asked.
    """

    def __init__(self) -> None:
        self._by_page: OrderedDict[_Page, tuple[float, list[_Source]]] = OrderedDict()

    def note(self, spec: ShelfSpec, hashes: list[bytes], owners: list[Owner]) -> None:
        by_page: dict[_Page, list[_Source]] = {}
        for owner in owners:
            if pages := leading_true(owner.holds):
                source = owner.distance, random.random(), owner.incarnation, owner.address
                by_page.setdefault((spec.namespace, owner.shard, hashes[pages - 1]), []).append(source)
        until_s = time.monotonic() + _KEPT_S
        for page, sources in by_page.items():
            self._by_page.pop(page, None)
            self._by_page[page] = until_s, sorted(sources)[:_MAX_OWNERS]
        while len(self._by_page) > _MAX_PREFIXES:
            self._by_page.popitem(last=False)

    def guess(self, spec: ShelfSpec, hashes: list[bytes]) -> list[Owner]:
        until_s, sources = self._by_page.get((spec.namespace, spec.shard, hashes[-1]), (0.0, []))
        if time.monotonic() > until_s:
            return []
        return [
            Owner(
                incarnation, address, spec.shard, np.frombuffer(bytearray(b"\1") * len(hashes), bool), steps
            )
            for steps, _, incarnation, address in sources
        ]
