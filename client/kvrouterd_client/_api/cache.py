"""An engine's registered tensors, and the operations on them."""

import math
import secrets
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from kvrouterd_client._api.transfer import Claim, Load, Store, Transfer
from kvrouterd_client._layout.footprint import Footprint, footprint
from kvrouterd_client._operations.claim import ClaimOperation
from kvrouterd_client._operations.control import ControlOperation
from kvrouterd_client._operations.handoff import OfferOperation, TakeOperation, WithdrawOperation
from kvrouterd_client._operations.handoff_record import MAX_METADATA_BYTES, Record
from kvrouterd_client._operations.leg_load import LoadOptions
from kvrouterd_client._operations.load import LoadOperation
from kvrouterd_client._operations.lookup import LookupOperation
from kvrouterd_client._operations.operation import Operation, Outcome, Scope
from kvrouterd_client._operations.store import StoreOperation
from kvrouterd_client._protocol.arguments import (
    check_slots,
    hint_json,
    integer,
    integers,
    plain_slots,
    seconds,
    text,
)
from kvrouterd_client._protocol.generated import control_pb2
from kvrouterd_client._protocol.results import ControlResult, LookupResult, Result, Status, TakeResult
from kvrouterd_client._protocol.wire import MAX_PIN_S, MAX_REQUEST_PAGES, Integers, check_hashes, join_hashes

DEFAULT_TIMEOUT_S = 5.0
CONTROL_TIMEOUT_S = 60.0


class Cache:
    """An engine's KV tensors, as `Client.register` returns them. It is thread-safe.

    `hashes` names consecutive pages of one prompt, and `slots` gives each page's index along the tensors'
    first axis. If the cache was registered with `groups`, `slots` has one such list for each group, and that
    of a windowed or snapshot group may leave out leading pages that it does not need.

    `hint` is a `kv.fetch` hint in Dynamo's format, as a dict or JSON. Its source is asked before the router.

    Misuse raises ValueError or IndexError at once. Any other failure is a short result.
    """

    def __init__(self, scope: Scope, slots_by_group: bool) -> None:
        self._scope = scope
        self._layout = scope.layout
        self._slots_by_group = slots_by_group
        self._handoffs: WeakValueDictionary[tuple[str, type], Operation[Any]] = WeakValueDictionary()

    @property
    def footprint(self) -> Footprint:
        return footprint(self._layout)

    def store(
        self, hashes: Sequence[bytes], slots: Any, timeout: float = DEFAULT_TIMEOUT_S, layerwise: bool = False
    ) -> Store:
        """Copies the pages that the node lacks. The result counts the leading pages that it now holds.

        With `layerwise`, each layer is copied only after `Store.layer_ready`.
        """
        hashes = check_hashes(hashes)
        tokens = len(hashes) * self._layout.page_tokens
        legs = self._layout.own_legs(hashes, self._slots(slots, tokens, written=False), tokens)
        return Store(StoreOperation(self._scope, seconds("timeout", timeout), legs, tokens, bool(layerwise)))

    def lookup(
        self, hashes: Sequence[bytes], timeout: float = DEFAULT_TIMEOUT_S, *, hint: Any = None
    ) -> LookupResult:
        """Finds the longest prefix that exists anywhere. It claims nothing, so a load may find less."""
        return self.start_lookup(hashes, timeout, hint=hint).result()

    def start_lookup(
        self, hashes: Sequence[bytes], timeout: float = DEFAULT_TIMEOUT_S, *, hint: Any = None
    ) -> Transfer[LookupResult]:
        """`lookup`, without blocking."""
        return Transfer(
            LookupOperation(self._scope, seconds("timeout", timeout), check_hashes(hashes), hint_json(hint))
        )

    def load(
        self,
        hashes: Sequence[bytes],
        slots: Any,
        timeout: float = DEFAULT_TIMEOUT_S,
        keep: bool | None = None,
        layerwise: bool = False,
        *,
        hint: Any = None,
    ) -> Load:
        """Fills the slots from this node and its peers. Slots past the result's `pages` are undefined.

        `keep` says whether fetched pages stay here; with None, only if they displace nothing better.
        `layerwise` delivers the first layers of every page first, for `Load.wait_layer`.
        """
        if keep not in (None, True, False):
            raise ValueError(f"keep must be True, False or None, not {keep!r}")
        hashes = check_hashes(hashes)
        keep = None if keep is None else bool(keep)
        slots = self._slots(slots, len(hashes) * self._layout.page_tokens, written=True)
        options = LoadOptions(keep, bool(layerwise), hint_json(hint), linger=keep is None, direct=not keep)
        return Load(LoadOperation(self._scope, seconds("timeout", timeout), hashes, slots, options))

    def claim(
        self,
        hashes: Sequence[bytes],
        timeout: float = DEFAULT_TIMEOUT_S,
        *,
        hold: float = 30.0,
        hint: Any = None,
    ) -> Claim:
        """Brings the pages to this node, checks them, and holds them until released or for `hold` seconds.

        Meanwhile a load of them is a local hit, and `Claim.view` reads them in place.
        """
        if not seconds("hold", hold):
            raise ValueError("hold must be more than 0 seconds")
        options = LoadOptions(hint_json=hint_json(hint), hold_s=float(hold))
        return Claim(ClaimOperation(self._scope, seconds("timeout", timeout), check_hashes(hashes), options))

    def offer(
        self,
        request_id: str,
        slots: Any,
        *,
        tokens: int,
        position: int | None = None,
        metadata: bytes = b"",
        metadata_version: int = 0,
        ttl: float = 60.0,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> Transfer[Result]:
        """Hands over `tokens` tokens of KV, partial last page included, for a `take` with this id.

        Once the transfer is done the slots are free, and the node holds the pages until they are taken,
        withdrawn or `ttl` seconds old. `position` is where decoding resumes, by default `tokens`.
        """
        if not isinstance(metadata, bytes) or len(metadata) > MAX_METADATA_BYTES:
            raise ValueError(f"metadata must be bytes, at most {MAX_METADATA_BYTES} of them")
        tokens = integer("tokens", tokens, minimum=1)
        record = Record(
            offer_id=1 + secrets.randbits(63),
            tokens=tokens,
            position=tokens if position is None else integer("position", position, minimum=0),
            metadata_version=integer("metadata_version", metadata_version, minimum=0),
            metadata_hex=metadata.hex(),
            identity=self._layout.identity,
            shard_identity=self._layout.shard_identity,
        )
        timeout = seconds("timeout", timeout)
        ttl = seconds("ttl", ttl)
        slots = self._slots(slots, tokens, written=False)
        if not ttl:
            raise ValueError("ttl must be more than 0 seconds")
        request_id = text("request_id", request_id)
        return self._hand_off(
            request_id, OfferOperation(self._scope, timeout, request_id, record, slots, ttl)
        )

    def take(
        self,
        request_id: str,
        slots: Any,
        *,
        tokens: int,
        metadata_version: int = 0,
        timeout: float = 30.0,
        attempt: int = 0,
        first_page: int = 0,
    ) -> Transfer[TakeResult]:
        """Fills the slots from an offer, waiting for it if need be. It is all or nothing.

        If the offer differs in tokens, metadata version or layout, it is `invalid` and writes no slot.
        The offer goes once every rank has taken it in one `attempt`, so number them if the ranks try again.
        Pages before `first_page`, which the caller has already, are not fetched and need no slots.
        """
        tokens = integer("tokens", tokens, minimum=1)
        version = integer("metadata_version", metadata_version, minimum=0)
        if integer("first_page", first_page, minimum=0) >= self._layout.pages_in(tokens):
            raise ValueError(f"first_page {first_page} is past the pages of {tokens} tokens")
        timeout = seconds("timeout", timeout)
        slots = self._slots(slots, tokens, True, first_page)
        request_id = text("request_id", request_id)
        attempt = integer("attempt", attempt, minimum=0)
        taking = TakeOperation(self._scope, timeout, request_id, slots, tokens, version, attempt, first_page)
        return self._hand_off(request_id, taking)

    def withdraw(self, request_id: str, timeout: float = DEFAULT_TIMEOUT_S) -> Transfer[Result]:
        """Frees what is on offer under this id, from either side. It is a miss if nothing is.

        It also cancels this cache's own offer or take of the id.
        """
        withdrawing = WithdrawOperation(
            self._scope, seconds("timeout", timeout), text("request_id", request_id)
        )
        for kind in (OfferOperation, TakeOperation):
            if operation := self._handoffs.get((request_id, kind)):
                operation.stop(Status.CANCELLED, "withdrawn")
        return Transfer(withdrawing)

    def prefetch(
        self, hashes: Sequence[bytes], timeout: float = CONTROL_TIMEOUT_S, *, hint: Any = None
    ) -> Transfer[ControlResult]:
        """Brings this rank's pages into the node's memory, from peers or its disk."""
        return self._control(
            "Prefetch", control_pb2.PrefetchRequest(pages=self._pages(hashes, hint)), timeout
        )

    def pin(
        self, hashes: Sequence[bytes], ttl: float, timeout: float = CONTROL_TIMEOUT_S
    ) -> Transfer[ControlResult]:
        """`prefetch`, and keeps the pages in memory for `ttl` seconds, whatever becomes of this client."""
        if not seconds("ttl", ttl, MAX_PIN_S):
            raise ValueError("ttl must be more than 0 seconds")
        request = control_pb2.PinRequest(pages=self._pages(hashes), ttl_ms=math.ceil(1000 * ttl))
        return self._control("Pin", request, timeout)

    def unpin(self, hashes: Sequence[bytes], timeout: float = DEFAULT_TIMEOUT_S) -> Transfer[ControlResult]:
        return self._control("Unpin", control_pb2.UnpinRequest(pages=self._pages(hashes)), timeout)

    def replicate(
        self, hashes: Sequence[bytes], nodes: int, timeout: float = CONTROL_TIMEOUT_S
    ) -> Transfer[ControlResult]:
        """Has other nodes prefetch the pages, until `nodes` hold them."""
        request = control_pb2.ReplicateRequest(
            pages=self._pages(hashes), nodes=integer("nodes", nodes, minimum=1)
        )
        return self._control("Replicate", request, timeout)

    def _pages(self, hashes: Sequence[bytes], hint: Any = None) -> control_pb2.Pages:
        shelves = [spec.to_message() for spec in self._layout.specs]
        return control_pb2.Pages(
            hashes=join_hashes(check_hashes(hashes)), shelves=shelves, hint_json=hint_json(hint)
        )

    def _control(self, method: str, request: Any, timeout: float) -> Transfer[ControlResult]:
        return Transfer(ControlOperation(self._scope, seconds("timeout", timeout), method, request))

    def _by_group(self, slots: Any) -> Any:
        if not self._slots_by_group:
            return [slots]
        is_list = isinstance(slots, Sequence) or bool(getattr(slots, "ndim", 0))
        if not is_list or len(slots) != len(self._layout.groups):
            raise ValueError(f"slots must have one list for each of the {len(self._layout.groups)} groups")
        return slots

    def _hand_off(self, request_id: str, operation: Operation[Outcome]) -> Transfer[Outcome]:
        transfer = Transfer(operation)
        self._handoffs[request_id, type(operation)] = operation
        return transfer

    def _slots(self, slots: Any, tokens: int, written: bool, skipped: int = 0) -> list[Integers]:
        layout = self._layout
        pages = self._layout.pages_in(tokens)
        if pages > MAX_REQUEST_PAGES:
            raise ValueError(f"{pages} pages exceed the limit of {MAX_REQUEST_PAGES} for one request")
        slots = self._by_group(slots)
        checked = []
        for index, (group, first_page) in enumerate(
            zip(layout.groups, layout.first_pages(tokens, skipped), strict=True)
        ):
            name = f"slots of group {index}" if self._slots_by_group else "slots"
            plain = plain_slots(slots[index], group.slots)
            checked.append(integers(name, slots[index]) if plain is None else plain)
            if not pages - first_page <= len(checked[-1]) <= pages:
                needed = f", which needs the last {pages - first_page}" if first_page else ""
                raise ValueError(f"got {pages} pages but {len(checked[-1])} {name}{needed}")
            if plain is None:
                check_slots(checked[-1], group.slots, written)
            if written and not group.writable:
                raise ValueError("cannot load into tensors that are read-only or broadcast")
        return checked
