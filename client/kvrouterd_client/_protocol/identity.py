"""What names a page's bytes: namespaces, shelves, router keys and checksums."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.wire import (
    MAX_BANDS,
    MAX_HASH_BYTES,
    MAX_IDENTITY_BYTES,
    MAX_SHARDS,
    Bytes,
    Digests,
    Flags,
)

# Engines publish only 64 bits of each block hash. A namespace with this field holds such hashes.
EVENT_HASH_FIELD = "events of"
EVENT_HASH_PARTS = {"vllm": slice(-8, None), "sglang": slice(8)}
_MIXING_FACTORS = np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53)
_HALF_WORD = np.uint64(33)
_BAND_NUMBERS = np.arange(MAX_BANDS, dtype=np.uint64)
_PADDED_HASH = np.dtype(f"S{MAX_HASH_BYTES}")


class Shard(NamedTuple):
    """One rank's part of one group's pages."""

    group: int = 0
    rank: int = 0
    ranks: int = 1
    layout_tag: int = 0

    @classmethod
    def from_message(cls, message: common_pb2.Shard) -> "Shard":
        if not message.index < message.count <= MAX_SHARDS:
            raise ValueError(f"shard {message.index} of {message.count}: need index < count <= {MAX_SHARDS}")
        return cls(message.group, message.index, message.count, message.layout_tag)

    def to_message(self) -> common_pb2.Shard:
        self.fill(message := common_pb2.Shard())
        return message

    def fill(self, message: common_pb2.Shard) -> None:
        message.group, message.index, message.count, message.layout_tag = self


@dataclass(frozen=True, eq=False)
class ShelfSpec:
    """A shelf holds the equally sized pages of one namespace and shard."""

    identity: Mapping[str, str]
    shard: Shard
    band_bytes: tuple[int, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.band_bytes) <= MAX_BANDS or min(self.band_bytes) < 1:
            raise ValueError(f"a page must have 1 to {MAX_BANDS} bands, none of them empty")
        if self.page_bytes >= 1 << 48:
            raise ValueError(f"a page of {self.page_bytes} bytes is larger than any pool")
        check_identity(self.identity)

    @classmethod
    def from_message(cls, message: engine_pb2.Register) -> "ShelfSpec":
        return cls(dict(message.identity), Shard.from_message(message.shard), tuple(message.band_bytes))

    def to_message(self) -> engine_pb2.Register:
        return engine_pb2.Register(
            identity=self.identity, shard=self.shard.to_message(), band_bytes=self.band_bytes
        )

    @cached_property
    def namespace(self) -> bytes:
        return digest(self.identity)

    @cached_property
    def family(self) -> bytes:
        return family_of(self.identity)

    @cached_property
    def id(self) -> bytes:
        return digest([self.namespace.hex(), self.shard, self.band_bytes])

    @cached_property
    def page_bytes(self) -> int:
        return sum(self.band_bytes)

    @cached_property
    def band_starts(self) -> tuple[int, ...]:
        """Each band's offset in the page, then the page's size."""
        return (0, *accumulate(self.band_bytes))

    def router_keys(self, hashes: Sequence[bytes]) -> Digests:
        if kernel.INSTRUCTION_SETS:
            return np.frombuffer(kernel.extension.router_keys(list(hashes), self.namespace), np.uint64)
        return router_keys(padded(hashes), self.namespace)

    def page_keys(self, hashes: Sequence[bytes]) -> Digests:
        """64 bits for each page, which differ between shelves."""
        return np.fromiter(self._page_keys(hashes), np.uint64, len(hashes))

    def checksum_masks(self, hashes: Sequence[bytes]) -> Digests:
        """A checksum is its band's digest XOR this, so that intact bytes of another page fail too."""
        return self.page_keys(hashes)[:, None] ^ _BAND_NUMBERS[: len(self.band_bytes)]

    def unmask(self, hashes: Sequence[bytes], bands: range, checksums: list[int]) -> list[list[int]]:
        """Each band's digests, from the checksums of those bands of one page after another."""
        keys = list(self._page_keys(hashes))
        return [
            [
                key ^ band ^ checksum
                for key, checksum in zip(keys, checksums[column :: len(bands)], strict=True)
            ]
            for column, band in enumerate(bands)
        ]

    def _page_keys(self, hashes: Sequence[bytes]) -> Iterator[int]:
        return map(xxh3_64_intdigest, hashes, repeat(int.from_bytes(self.id[:8], "little")))


def band_digests(rows: Any) -> list[int]:
    """`rows` holds one band of several pages, a row each. A device's bytes are hashed in a host copy."""
    return list(map(xxh3_64_intdigest, rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()))


def digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).digest()


def check_identity(identity: Mapping[str, str]) -> None:
    if sum(len(name) + len(value) for name, value in identity.items()) > MAX_IDENTITY_BYTES:
        raise ValueError(f"model, tenant and layout together exceed {MAX_IDENTITY_BYTES} characters")


def family_of(identity: Mapping[str, str]) -> bytes:
    """Equal for namespaces that were probably meant to share pages."""
    return digest([identity.get(field) for field in ("model", "tenant", "domain")])


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    fields = sorted(field for field in {*ours, *theirs} if ours.get(field) != theirs.get(field))
    return "; ".join(
        f"{field[:80]} is {ours.get(field, 'unset')[:80]} here but {theirs.get(field, 'unset')[:80]} there"
        for field in fields[:4]
    )


def router_keys(hashes: Bytes, namespace: bytes) -> Digests:
    """`hashes` has a row for each page. router.proto defines the keys, so that they can be made in bulk."""
    if hashes.shape[1] < MAX_HASH_BYTES:
        hashes = np.hstack([hashes, np.zeros((len(hashes), MAX_HASH_BYTES - hashes.shape[1]), np.uint8)])
    words = np.bitwise_xor(hashes.view("<u8").T, np.frombuffer(namespace, "<u8")[:, None], order="C")
    for factor in _MIXING_FACTORS:
        words ^= words >> _HALF_WORD
        words *= factor
    words ^= words >> _HALF_WORD
    keys: Digests = np.add.reduce(words)
    return keys


def padded(hashes: Sequence[bytes]) -> Bytes:
    """None may be longer than a page hash can be."""
    if len(joined := b"".join(hashes)) == MAX_HASH_BYTES * len(hashes):
        return np.frombuffer(joined, np.uint8).reshape(-1, MAX_HASH_BYTES)
    return np.array(hashes, _PADDED_HASH).view(np.uint8).reshape(-1, MAX_HASH_BYTES)


def whole_pages(present: Mapping[Shard, Flags], own: Shard) -> dict[int, Flags]:
    """For each number of shards that `own`'s group is stored in, the pages that exist in all of them."""
    if own.ranks == 1 and len(present) == 1 and own in present:
        return {1: present[own]}
    by_rank: dict[int, dict[int, Flags]] = {}
    for shard, flags in present.items():
        other_layout = shard[:3] == own[:3] and shard != own
        if shard.group == own.group and not other_layout:
            ranks = by_rank.setdefault(shard.ranks, {})
            ranks[shard.rank] = ranks[shard.rank] | flags if shard.rank in ranks else flags
    return {
        count: reduce(np.logical_and, ranks.values())
        for count, ranks in by_rank.items()
        if len(ranks) == count
    }


def any_of(flags: Iterable[Flags], pages: int) -> Flags:
    """It may return one of `flags` itself."""
    given = list(flags)
    if len(given) == 1:
        return given[0]
    return reduce(np.logical_or, given) if given else np.zeros(pages, np.bool_)
