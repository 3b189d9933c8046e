"""The nodes that are reporting, and what their holders stand for. No I/O and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from kvrouterd.router.holder_table import LAYERS, HolderTable
from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, Shard, check_identity, digest, family_of
from kvrouterd_client._protocol.wire import MAX_NODE_SHARDS

MAX_HOLDERS_PER_NODE = len(LAYERS) * MAX_NODE_SHARDS
_MAX_NODE_BYTES = 4096
_REMEMBERED_NAMESPACES = 256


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

    def kind_of(self, change: router_pb2.Change) -> tuple[Shard, int]:
        kind = Shard.from_message(change.shard), change.tier
        if change.tier not in LAYERS:
            raise ValueError(f"tier {change.tier} is not known to this router")
        if kind not in self.holders and len(self.holders) >= MAX_HOLDERS_PER_NODE:
            raise ValueError(f"a node may report at most {MAX_HOLDERS_PER_NODE} pairs of shard and tier")
        return kind


@dataclass(slots=True)
class Holder:
    member: Member
    shard: Shard
    tier: int
    # The runs of its last answer to Locate, and that answer. Most queries find only a shared first page.
    last_located: tuple[tuple[int, ...], bytes] = ((), b"")


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.holders: dict[int, Holder] = {}
        # The members that named each namespace, and the namespaces by tenant and model name, and by family.
        self._namers: dict[bytes, set[Member]] = {}
        self._namespaces: dict[object, dict[bytes, dict[str, str]]] = {}
        self.holder_table = HolderTable()
        # A member with holders has a slot, which is its place in a query's arrays. Free slots have None.
        self.slots: list[Member | None] = []
        # By slot: a Prefix message that names only that node. Joined, such messages read as one.
        self.names: list[bytes] = []
        self._slot_by_member: dict[Member, int] = {}
        self._free_slots: list[int] = []

    def __contains__(self, member: Member) -> bool:
        return self.members.get(member.address) is member

    def serving(self, model: str) -> list[Member]:
        """The nodes whose engine may serve a model: those that gave its address, if any did."""
        able = [member for member in self.members.values() if _serves(member.node.engine_model, model)]
        return [member for member in able if member.node.engine_url] or able

    def add_holder(self, member: Member, kind: tuple[Shard, int], holder: int) -> None:
        member.holders[kind] = holder
        shard, tier = kind
        self.holders[holder] = Holder(member, shard, tier)
        if member not in self._slot_by_member:
            self._seat(member)
        self.holder_table.add(holder, self._slot_by_member[member], shard, tier)

    def members_in(self, slots: Iterable[int]) -> list[Member]:
        return list(filter(None, map(self.slots.__getitem__, slots)))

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
        for holder in member.holders.values():
            del self.holders[holder]
            self.holder_table.remove(holder)
        if (slot := self._slot_by_member.pop(member, None)) is not None:
            self.slots[slot] = None
            self._free_slots.append(slot)
        for namespace in list(member.namespaces):
            self._forget(member, namespace)

    def _seat(self, member: Member) -> None:
        if not self._free_slots:
            self._free_slots.append(len(self.slots))
            self.slots.append(None)
            self.names.append(b"")
        slot = self._slot_by_member[member] = self._free_slots.pop()
        self.slots[slot] = member
        self.names[slot] = router_pb2.Prefix(nodes=[member.address]).SerializeToString()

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
