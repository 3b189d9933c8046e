"""The nodes that are reporting, and what they hold. No I/O and no clock."""

from dataclasses import dataclass, field

from kvrouterd.router.index import Index
from kvrouterd.serving.address import Address
from kvrouterd_client._identity import Shard, check_identity, digest, family_of, router_keys
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import MAX_REQUEST_PAGES, unpack_digests

MAX_SHARDS_PER_NODE = 4096
_REMEMBERED_NAMESPACES = 256


class StaleInventoryError(Exception):
    """The router's picture of a node can no longer be trusted, so the node must start over."""


@dataclass(eq=False)
class Member:
    """One inventory stream. Once it has left the fleet, nothing that it still sends counts."""

    node: router_pb2.Node
    next_sequence: int = 0
    holders: dict[tuple[Shard, int], int] = field(default_factory=dict)
    # Its latest namespaces, as (family, namespace), oldest first.
    namespaces: list[tuple[bytes, bytes]] = field(default_factory=list)


@dataclass
class _Namespace:
    identity: dict[str, str]
    mentions: int = 0


class Fleet:
    def __init__(self) -> None:
        self.index = Index()
        self.members: dict[str, Member] = {}
        self._holdings: dict[int, router_pb2.Holding] = {}
        self._families: dict[bytes, dict[bytes, _Namespace]] = {}

    def join(self, node: router_pb2.Node) -> Member:
        Address.parse(node.address)
        if not node.incarnation:
            raise ValueError("a node's incarnation must not be 0")
        if earlier := self.members.get(node.address):
            self.leave(earlier)
        # Copied, since a submessage keeps its whole request in memory.
        member = Member(router_pb2.Node(incarnation=node.incarnation, address=node.address))
        self.members[node.address] = member
        return member

    def leave(self, member: Member) -> None:
        if self.members.get(member.node.address) is member:
            del self.members[member.node.address]
            for holder in member.holders.values():
                self.index.drop_holder(holder)
                del self._holdings[holder]
            self._forget_namespaces(member, keep=0)

    def apply(self, member: Member, report: router_pb2.InventoryRequest) -> int:
        """Returns the number of page events applied."""
        if self.members.get(member.node.address) is not member:
            raise StaleInventoryError("a newer stream has replaced this one")
        if report.sequence != member.next_sequence:
            self.leave(member)
            raise StaleInventoryError(f"expected sequence {member.next_sequence}, got {report.sequence}")
        member.next_sequence += 1
        for namespace in report.namespaces:
            self._remember(member, dict(namespace.fields))
        events = 0
        for change in report.changes:
            holder = self._holder(member, change)
            keys = unpack_digests(change.added or change.removed)
            (self.index.add if change.HasField("added") else self.index.remove)(holder, keys)
            events += len(keys)
        return events

    def match(self, query: router_pb2.Query) -> router_pb2.Holdings:
        keys = unpack_digests(query.keys)
        if len(keys) > MAX_REQUEST_PAGES:
            raise ValueError(f"{len(keys)} keys exceed the limit of {MAX_REQUEST_PAGES} for one query")
        answer = router_pb2.Holdings()
        for holder, runs in self.index.match(keys).items():
            answer.holdings.append(self._holdings[holder])
            answer.holdings[-1].runs.extend(runs)
        if not answer.holdings:
            for namespace, known in self._families.get(query.family, {}).items():
                if self.index.match(router_keys(query.probes[:2], namespace)):
                    answer.rival.fields.update(known.identity)
                    break
        return answer

    def _remember(self, member: Member, identity: dict[str, str]) -> None:
        check_identity(identity)
        family, namespace = family_of(identity), digest(identity)
        self._families.setdefault(family, {}).setdefault(namespace, _Namespace(identity)).mentions += 1
        member.namespaces.append((family, namespace))
        self._forget_namespaces(member, keep=_REMEMBERED_NAMESPACES)

    def _forget_namespaces(self, member: Member, keep: int) -> None:
        while len(member.namespaces) > keep:
            family, namespace = member.namespaces.pop(0)
            known = self._families[family]
            known[namespace].mentions -= 1
            if not known[namespace].mentions:
                del known[namespace]
            if not known:
                del self._families[family]

    def _holder(self, member: Member, change: router_pb2.Change) -> int:
        shard = Shard.from_message(change.shard)
        if change.tier == common_pb2.TIER_UNSPECIFIED:
            raise ValueError("a change must name its tier")
        if (shard, change.tier) not in member.holders:
            if len(member.holders) >= MAX_SHARDS_PER_NODE:
                raise ValueError(f"a node may report at most {MAX_SHARDS_PER_NODE} different shards")
            holder = member.holders[shard, change.tier] = self.index.add_holder()
            self._holdings[holder] = router_pb2.Holding(
                node=member.node, shard=shard.to_message(), tier=change.tier
            )
        return member.holders[shard, change.tier]
