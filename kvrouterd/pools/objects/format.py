"""Format version 1 of an object: some pages of one shelf, written once and read by range.

Its key is `v1/TENANT/MODEL/NAMESPACE-RANDOM-HEADER_BYTES.kvo`, where the first four are hexadecimal. TENANT
and MODEL are digests, so that no name that a client chose becomes a path.

The header is the magic, the XXH3-64 of the rest as 8 little-endian bytes, and a JSON object: the `shelf` as
in a ledger, the `codec`, and for each page its hash, and the checksum and stored size of each band. The body
has band 0 of every page, then band 1, and so on. Each of those chunks is compressed on its own. With the
codec `zstd-planes`, its even bytes come before its odd ones, which sets the exponents of 16-bit floats apart.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from kvrouterd.pools.ledger import SHELF_ERRORS, describe_shelf, parse_shelf
from kvrouterd_client._protocol.identity import ShelfSpec, digest
from kvrouterd_client._protocol.wire import Bytes, Digests, Integers, check_hashes

ROOT = "v1"
_MAGIC = b"KVROBJ1\0"
_KEY = re.compile(rf"{ROOT}/([0-9a-f]{{16}})/[0-9a-f]{{16}}/([0-9a-f]{{64}})-[0-9a-f]{{16}}-(\d{{1,7}})\.kvo")
_CODECS = ("raw", "zstd", "zstd-planes")
_SAMPLE_BYTES = 128 << 10
# Below this ratio, the reader's time to decompress is not worth the bytes saved.
_MIN_RATIO = 1.1


class Key(NamedTuple):
    """What an object's name says of it."""

    tenant_digest: str
    namespace: bytes
    header_bytes: int

    @classmethod
    def parse(cls, name: str) -> "Key | None":
        """None for anything that is not ours, which is then neither read nor deleted."""
        match = _KEY.fullmatch(name)
        return cls(match[1], bytes.fromhex(match[2]), int(match[3])) if match else None


def name_digest(name: str) -> str:
    return digest(name).hex()[:16]


def folder_of(model: str, tenant: str) -> str:
    return f"{ROOT}/{name_digest(tenant)}/{name_digest(model)}"


@dataclass(eq=False)
class Header:
    """An object's pages. The arrays have a row for each page, and a column for each band."""

    spec: ShelfSpec
    codec: str
    hashes: list[bytes]
    checksums: Digests
    chunk_bytes: Integers
    size_bytes: int

    @cached_property
    def chunk_starts(self) -> Integers:
        ends = np.cumsum(self.chunk_bytes.T).reshape(self.chunk_bytes.T.shape).T
        starts: Integers = self.size_bytes + ends - self.chunk_bytes
        return starts

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        """Raises ValueError if it is damaged."""
        text = data[16:]
        if data[:16] != _MAGIC + xxh3_64_intdigest(text).to_bytes(8, "little"):
            raise ValueError("its header is damaged")
        try:
            fields = json.loads(text)
            spec, hashes = (
                parse_shelf(fields["shelf"]),
                check_hashes(list(map(bytes.fromhex, fields["hashes"]))),
            )
            shape = len(hashes), len(spec.band_bytes)
            checksums = np.array(fields["checksums"], np.uint64).reshape(shape)
            chunk_bytes = np.array(fields["chunk_bytes"], np.int64).reshape(shape)
            if fields["codec"] not in _CODECS or chunk_bytes.min() < 1:
                raise ValueError
        except SHELF_ERRORS:
            raise ValueError("its header is not of format 1") from None
        return cls(spec, fields["codec"], hashes, checksums, chunk_bytes, len(data))


def encode(
    spec: ShelfSpec, hashes: Sequence[bytes], checksums: Digests, pages: Bytes
) -> tuple[str, Header, bytes]:
    """A new object's name, header and bytes. `pages` has a row for each."""
    codec = _choose_codec(pages[len(pages) // 2])
    compressor = zstandard.ZstdCompressor(level=1)
    chunks = [
        _compress(compressor, codec, page[start:end])
        for start, end in pairwise(spec.band_starts)
        for page in pages
    ]
    chunk_bytes = np.array(list(map(len, chunks))).reshape(-1, len(pages)).T
    fields: Mapping[str, Any] = {
        "shelf": describe_shelf(spec),
        "codec": codec,
        "hashes": [each.hex() for each in hashes],
        "checksums": checksums.tolist(),
        "chunk_bytes": chunk_bytes.tolist(),
    }
    text = json.dumps(fields, separators=(",", ":")).encode()
    head = _MAGIC + xxh3_64_intdigest(text).to_bytes(8, "little") + text
    folder = folder_of(spec.identity.get("model", ""), spec.identity.get("tenant", ""))
    name = f"{folder}/{spec.namespace.hex()}-{secrets.token_hex(8)}-{len(head)}.kvo"
    return (
        name,
        Header(spec, codec, list(hashes), checksums, chunk_bytes, len(head)),
        b"".join([head, *chunks]),
    )


def decode(codec: str, chunk: Bytes, into: Bytes) -> None:
    """Raises ValueError unless the chunk fills `into`. Whoever reads the page checks its checksum."""
    if codec == "raw":
        into[:] = chunk
        return
    plain = into if codec == "zstd" else np.empty_like(into)
    try:
        # A stream, so that the size that a damaged frame claims is never allocated.
        if zstandard.ZstdDecompressor().stream_reader(chunk.data, len(chunk)).readinto(plain.data) != len(
            into
        ):
            raise ValueError("a chunk is too short")
    except zstandard.ZstdError as error:
        raise ValueError(f"a chunk is damaged: {error}") from None
    if codec == "zstd-planes":
        _join_planes(plain, into)


def _join_planes(planes: Bytes, into: Bytes) -> None:
    """In 16-bit words, which numpy does three times as fast as strided bytes."""
    pairs = len(into) // 2
    even, odd = planes[: len(into) - pairs], planes[len(into) - pairs :]
    words = into[: 2 * pairs].view("<u2")
    np.multiply(odd, np.uint16(256), out=words, dtype=np.uint16)
    words |= even[:pairs]
    into[2 * pairs :] = even[pairs:]


def _compress(compressor: zstandard.ZstdCompressor, codec: str, chunk: Bytes) -> bytes | memoryview:
    if codec == "raw":
        return chunk.data
    if codec == "zstd":
        return compressor.compress(chunk.data)
    # No block holds both planes. Mantissas are then stored as they are, and cost no time to decode.
    stream = compressor.compressobj(len(chunk))
    even = stream.compress(chunk[::2].tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return even + stream.compress(chunk[1::2].tobytes()) + stream.flush()


def _choose_codec(page: Bytes) -> str:
    """By a trial, since a node does not know its pages' dtypes."""
    middle = max(0, len(page) - _SAMPLE_BYTES) // 4 * 2
    sample, compressor = page[middle : middle + _SAMPLE_BYTES], zstandard.ZstdCompressor(level=1)
    sizes = {codec: len(_compress(compressor, codec, sample)) * _MIN_RATIO for codec in _CODECS}
    return min(_CODECS, key=(sizes | {"raw": len(sample)}).__getitem__)
