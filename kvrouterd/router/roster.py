"""The nodes that are reporting, and what their holders stand for. No I/O and no clock."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple

from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, Shard, check_identity, digest, family_of
from kvrouterd_client._protocol.wire import MAX_NODE_SHARDS

_TIERS = {common_pb2.TIER_HOST, common_pb2.TIER_ENGINE, common_pb2.TIER_GPU, common_pb2.TIER_DISK}
MAX_HOLDERS_PER_NODE = len(_TIERS) * MAX_NODE_SHARDS
_MAX_NODE_BYTES = 4096
_REMEMBERED_NAMESPACES = 256
# Some 20 MB of remembered cohorts, at about 100 bytes a holder.
_MAX_COHORT_HOLDERS, _COHORT_OVERHEAD = 200_000, 8
_PART, _MEMBER = attrgetter("part"), attrgetter("member")


class StaleInventoryError(Exception):
    """The router's picture of a node can no longer be trusted, so the node must start over."""


@dataclass(eq=False)
class Member:
    """One inventory stream. Once it has left the roster, nothing that it still sends counts."""

    node: router_pb2.Node
    load: float = 0.0
    engines_are_down: bool = False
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
    # Its kind, and then its rank: stored, since queries sort thousands of holders by it.
    part: tuple[int, int, int, int]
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
        # The members that named each namespace, and the namespaces by tenant and model name, and by family.
        self._namers: dict[bytes, set[Member]] = {}
        self._namespaces: dict[object, dict[bytes, dict[str, str]]] = {}
        self._cohorts: dict[frozenset[int], list[Cohort]] = {}
        self._cohort_holders = 0

    def __contains__(self, member: Member) -> bool:
        return self.members.get(member.address) is member

    def serving(self, model: str) -> list[Member]:
        """The nodes whose engine may serve a model: those that gave its address, if any did."""
        able = [member for member in self.members.values() if _serves(member.node.engine_model, model)]
        return [member for member in able if member.node.engine_url] or able

    def add_holder(self, member: Member, kind: tuple[Shard, int], holder: int) -> None:
        member.holders[kind] = holder
        shard, tier = kind
        self.holders[holder] = Holder(member, shard, tier, (tier, shard.group, shard.ranks, shard.rank))
        self._forget_cohorts()

    def add_namespace(self, member: Member, identity: dict[str, str]) -> None:
        check_identity(identity)
        namespace = digest(identity)
        member.namespaces[namespace] = identity
        if namespace not in self._namers:
            self._namers[namespace] = set()
            for heading in _headings(identity):
                self._namespaces.setdefault(heading, {})[namespace] = identity
        self._namers[namespace].add(member)
        if len(member.namespaces) > _REMEMBERED_NAMESPACES:
            self._forget(member, next(iter(member.namespaces)))

    def namespaces_of(self, family: bytes) -> list[tuple[bytes, dict[str, str]]]:
        return list(self._namespaces.get(family, {}).items())

    def namespaces_for(self, model: str, tenant: str, page_tokens: int) -> list[tuple[bytes, dict[str, str]]]:
        """Those that may have the pages of a gateway's prompt. With `page_tokens` 0, pages of any size."""
        named = self._namespaces.get((model.partition("@")[0], tenant, "target"), {})
        return [each for each in named.items() if _suits(each[1], model, page_tokens)]

    def remove(self, member: Member) -> None:
        del self.members[member.address]
        self._forget_cohorts()
        for holder in member.holders.values():
            del self.holders[holder]
        for namespace in list(member.namespaces):
            self._forget(member, namespace)

    def cohorts(self, holders: frozenset[int]) -> list[Cohort]:
        """Sorts the holders of a page by what they have of it."""
        if (found := self._cohorts.get(holders)) is None:
            self._cohort_holders += len(holders) + _COHORT_OVERHEAD
            if self._cohort_holders > _MAX_COHORT_HOLDERS:
                self._forget_cohorts()
            found = self._cohorts[holders] = list(self._find_cohorts(holders))
        return found

    def _find_cohorts(self, holders: frozenset[int]) -> Iterator[Cohort]:
        """No line runs once for each holder, since there may be thousands."""
        known = sorted(filter(None, map(self.holders.get, holders)), key=_PART)
        parts = [(part, set(map(_MEMBER, run))) for part, run in groupby(known, _PART)]
        for kind, of_kind in groupby(parts, lambda each: each[0][:3]):
            by_rank_bits, all_bits = dict[int, set[Member]](), 0
            for (*_, rank), members in of_kind:
                all_bits |= 1 << rank
                for bits, others in list(by_rank_bits.items()):
                    if both := others & members:
                        by_rank_bits[bits | 1 << rank] = both
                        members -= both
                        others -= both
                by_rank_bits[1 << rank] = members
                by_rank_bits = {bits: each for bits, each in by_rank_bits.items() if each}
            for bits, members in by_rank_bits.items():
                yield Cohort(members, kind, bits, all_bits.bit_count() == kind[2])

    def _forget_cohorts(self) -> None:
        self._cohorts, self._cohort_holders = {}, 0

    def _forget(self, member: Member, namespace: bytes) -> None:
        identity = member.namespaces.pop(namespace)
        self._namers[namespace].remove(member)
        if not self._namers[namespace]:
            del self._namers[namespace]
            for heading in _headings(identity):
                del self._namespaces[heading][namespace]
                if not self._namespaces[heading]:
                    del self._namespaces[heading]


def _headings(identity: dict[str, str]) -> tuple[object, object]:
    """Nodes look a namespace up by its family, and gateways by its model's name without the revision."""
    name = identity.get("model", "").partition("@")[0]
    return family_of(identity), (name, identity.get("tenant"), identity.get("domain"))


def _covers(name: str, model: str) -> bool:
    """True if `model` is `name`, or a revision of it."""
    return model == name or model.startswith(f"{name}@")


def _serves(engine_model: str, model: str) -> bool:
    return not engine_model or _covers(engine_model, model) or _covers(model, engine_model)


def _suits(identity: dict[str, str], model: str, page_tokens: int) -> bool:
    theirs = identity.get("model", "")
    # A node may know neither the revision nor the page size of the engine whose events it follows.
    is_of_events = EVENT_HASH_FIELD in identity
    if not (_covers(model, theirs) or (is_of_events and _covers(theirs, model))):
        return False
    if not page_tokens or (is_of_events and "page_tokens" not in identity):
        return True
    return identity.get("page_tokens") == str(page_tokens)
