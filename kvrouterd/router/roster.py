"""The nodes that are reporting, and what their holders stand for. No I/O and no clock."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import count
from operator import or_
from typing import NamedTuple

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
        # A Prefix message that names only this node. Joined, such messages read as one.
        self.in_prefix = router_pb2.Prefix(nodes=[self.address]).SerializeToString()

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


# A tier, a group, and the number of shards that the group is stored in.
Kind = tuple[int, int, int]


class Cohort(NamedTuple):
    """Nodes that have the same shards of a page."""

    members: Set[Member]
    kind: Kind
    rank_bits: int
    # Whether every shard is on some node.
    is_whole: bool


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.holders: dict[int, Holder] = {}
        self._families: dict[bytes, dict[bytes, set[Member]]] = {}
        self.cohorts = lru_cache(maxsize=1024)(self._cohorts)

    def __contains__(self, member: Member) -> bool:
        return self.members.get(member.address) is member

    def serving(self, model: str) -> list[Member]:
        """The nodes whose engine may serve a model: those that gave its address, if any did."""
        able = [member for member in self.members.values() if member.node.engine_model in ("", model)]
        return [member for member in able if member.node.engine_url] or able

    def add_holder(self, member: Member, kind: tuple[Shard, int], holder: int) -> None:
        member.holders[kind] = holder
        self.holders[holder] = Holder(member, *kind)
        self.cohorts.cache_clear()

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
        self.cohorts.cache_clear()
        for holder in member.holders.values():
            del self.holders[holder]
        for namespace in list(member.namespaces):
            self._forget(member, namespace)

    def _cohorts(self, numbers: frozenset[int]) -> list[Cohort]:
        """Sorts the holders of a page by what they have of it."""
        ranks_by_kind: dict[Kind, dict[Member, int]] = {}
        for holder in filter(None, map(self.holders.get, numbers)):
            ranks = ranks_by_kind.setdefault((holder.tier, holder.shard.group, holder.shard.ranks), {})
            ranks[holder.member] = ranks.get(holder.member, 0) | 1 << holder.shard.rank
        cohorts = []
        for kind, ranks in ranks_by_kind.items():
            members_by_ranks: dict[int, set[Member]] = {}
            for member, bits in ranks.items():
                members_by_ranks.setdefault(bits, set()).add(member)
            is_whole = reduce(or_, members_by_ranks).bit_count() == kind[2]
            cohorts += [Cohort(members, kind, bits, is_whole) for bits, members in members_by_ranks.items()]
        return cohorts

    def _forget(self, member: Member, namespace: bytes) -> None:
        family = family_of(member.namespaces.pop(namespace))
        self._families[family][namespace].remove(member)
        if not self._families[family][namespace]:
            del self._families[family][namespace]
        if not self._families[family]:
            del self._families[family]
