"""The shelves that a node knows. One lasts while it has a page, a client or a transfer."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from kvrouterd.store.shelf import Shelf
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import MAX_NODE_SHARDS

MAX_SHELVES = 1 << 16


class _Grouping:
    """Shelves by something that they share. A group goes with its last shelf."""

    def __init__(self) -> None:
        self.groups: WeakValueDictionary[Hashable, WeakSet[Shelf]] = WeakValueDictionary()
        self._group_by_shelf: WeakKeyDictionary[Shelf, WeakSet[Shelf]] = WeakKeyDictionary()

    def add(self, key: Hashable, shelf: Shelf) -> None:
        self._group_by_shelf[shelf] = group = self.groups.setdefault(key, WeakSet())
        group.add(shelf)

    def with_pages(self, key: Hashable) -> list[Shelf]:
        return [shelf for shelf in self.groups.get(key, ()) if shelf.row_by_hash]


class Shelves:
    """The node's shelves, indexed so that a request costs the same however many namespaces there are."""

    def __init__(self) -> None:
        self.by_id: WeakValueDictionary[bytes, Shelf] = WeakValueDictionary()
        self._by_namespace = _Grouping()
        self._by_family = _Grouping()
        self._by_shard = _Grouping()

    def of_spec(self, spec: ShelfSpec) -> Shelf:
        if shelf := self.by_id.get(spec.id):
            return shelf
        if len(self.by_id) >= MAX_SHELVES:
            raise ValueError(f"the node has {MAX_SHELVES} layouts: free some with `kvrouterd clear`")
        # Past this, the routers would refuse the node's whole inventory.
        if spec.shard not in self._by_shard.groups and len(self._by_shard.groups) >= MAX_NODE_SHARDS:
            raise ValueError(f"the node has {MAX_NODE_SHARDS} different shards")
        shelf = self.by_id[spec.id] = Shelf(spec)
        self._by_namespace.add(spec.namespace, shelf)
        self._by_family.add(spec.family, shelf)
        self._by_shard.add(spec.shard, shelf)
        return shelf

    def in_namespace(self, namespace: bytes) -> list[Shelf]:
        return self._by_namespace.with_pages(namespace)

    def in_family(self, family: bytes) -> list[Shelf]:
        return self._by_family.with_pages(family)
