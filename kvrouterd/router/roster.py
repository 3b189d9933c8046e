"""The nodes that are reporting, and what their holders stand for. No I/O and no clock."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from kvrouterd.serving.address import Address
from kvrouterd_client._identity import Shard, check_identity, digest, family_of
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import MAX_NODE_SHARDS

_TIERS = {common_pb2.TIER_HOST, common_pb2.TIER_ENGINE, common_pb2.TIER_GPU, common_pb2.TIER_DISK}
MAX_HOLDERS_PER_NODE = len(_TIERS) * MAX_NODE_SHARDS
_MAX_NODE_BYTES = 4096
_REMEMBERED_NAMESPACES = 256


class StaleInventoryError(Exception):
    """The router's picture of a node can no longer be trusted, so the node must start over."""


@dataclass(eq=False)
class Member:
    """One inventory stream. Once it has left the roster, nothing that it still sends counts."""

    node: router_pb2.Node
    load: float = 0.0
    holders: dict[tuple[Shard, int], int] = field(default_factory=dict)
    # Its latest identities by namespace, oldest first.
    namespaces: dict[bytes, dict[str, str]] = field(default_factory=dict)
    # Higher for a stream that greeted this router later.
    arrival: int = field(default_factory=count().__next__)

    def __post_init__(self) -> None:
        Address.parse(self.node.address)
        if not self.node.incarnation:
            raise ValueError("a node's incarnation must not be 0")
        if self.node.ByteSize() > _MAX_NODE_BYTES:
            raise ValueError(f"a node's address, labels and engine exceed {_MAX_NODE_BYTES} bytes")
        # Copied, since a submessage keeps its whole request in memory.
        self.node = router_pb2.Node.FromString(self.node.SerializeToString())
        self.address: str = self.node.address

    def kind_of(self, change: router_pb2.Change) -> tuple[Shard, int]:
        kind = Shard.from_message(change.shard), change.tier
        if change.tier not in _TIERS:
            raise ValueError(f"tier {change.tier} is not known to this router")
        if kind not in self.holders and len(self.holders) >= MAX_HOLDERS_PER_NODE:
            raise ValueError(f"a node may report at most {MAX_HOLDERS_PER_NODE} pairs of shard and tier")
        return kind


@dataclass(slots=True)
class Holder:
    member: Member
    shard: Shard
    tier: int
    # The pages of its last answer to Locate, and that answer. Most queries find only a shared first page.
    last_located: tuple[int, bytes] = (0, b"")


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.holders: dict[int, Holder] = {}
        self._families: dict[bytes, dict[bytes, set[Member]]] = {}

    def __contains__(self, member: Member) -> bool:
        return self.members.get(member.address) is member

    def serving(self, model: str) -> list[Member]:
        """The nodes whose engine may serve a model: those that gave its address, if any did."""
        able = [member for member in self.members.values() if member.node.engine_model in ("", model)]
        return [member for member in able if member.node.engine_url] or able

    def add_holder(self, member: Member, kind: tuple[Shard, int], holder: int) -> None:
        member.holders[kind] = holder
        self.holders[holder] = Holder(member, *kind)

    def add_namespace(self, member: Member, identity: dict[str, str]) -> None:
        check_identity(identity)
        namespace = digest(identity)
        member.namespaces[namespace] = identity
        self._families.setdefault(family_of(identity), {}).setdefault(namespace, set()).add(member)
        if len(member.namespaces) > _REMEMBERED_NAMESPACES:
            self._forget(member, next(iter(member.namespaces)))

    def namespaces_of(self, family: bytes) -> Iterator[tuple[bytes, dict[str, str]]]:
        for namespace, members in self._families.get(family, {}).items():
            yield namespace, next(iter(members)).namespaces[namespace]

    def remove(self, member: Member) -> None:
        del self.members[member.address]
        for holder in member.holders.values():
            del self.holders[holder]
        for namespace in list(member.namespaces):
            self._forget(member, namespace)

    def _forget(self, member: Member, namespace: bytes) -> None:
        family = family_of(member.namespaces.pop(namespace))
        self._families[family][namespace].remove(member)
        if not self._families[family][namespace]:
            del self._families[family][namespace]
        if not self._families[family]:
            del self._families[family]
