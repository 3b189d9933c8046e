"""The router's latest answers, so that the load after a lookup need not ask again."""

import random
import time
from collections import OrderedDict
from dataclasses import replace

import numpy as np

from kvrouterd.node.owners import Owner
from kvrouterd_client._identity import Shard, ShelfSpec
from kvrouterd_client._wire import leading_true

# Short, so that a nearer copy or a new replica is soon used.
_KEPT_S = 2.0
_MAX_PREFIXES = 4096
_MAX_OWNERS = 8


class RecentOwners:
    """A prefix is known by its last page. A wrong guess costs a round trip before the router is asked."""

    def __init__(self) -> None:
        self._by_page: OrderedDict[tuple[bytes, Shard, bytes], tuple[float, list[Owner]]] = OrderedDict()

    def note(self, spec: ShelfSpec, hashes: list[bytes], owners: list[Owner]) -> None:
        by_page: dict[tuple[bytes, Shard, bytes], list[Owner]] = {}
        for owner in owners:
            if pages := leading_true(owner.holds):
                by_page.setdefault((spec.namespace, owner.shard, hashes[pages - 1]), []).append(owner)
        until_s = time.monotonic() + _KEPT_S
        for page, found in by_page.items():
            nearest = sorted(random.sample(found, len(found)), key=lambda owner: owner.distance)[:_MAX_OWNERS]
            self._by_page.pop(page, None)
            self._by_page[page] = until_s, [replace(owner, holds=owner.holds[:0].copy()) for owner in nearest]
        while len(self._by_page) > _MAX_PREFIXES:
            self._by_page.popitem(last=False)

    def guess(self, spec: ShelfSpec, hashes: list[bytes]) -> list[Owner]:
        until_s, owners = self._by_page.get((spec.namespace, spec.shard, hashes[-1]), (0.0, []))
        if time.monotonic() > until_s:
            return []
        return [
            Owner(each.incarnation, each.address, each.shard, np.ones(len(hashes), np.bool_), each.distance)
            for each in owners
        ]
