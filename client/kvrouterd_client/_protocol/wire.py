"""The protocol's version, limits and packed encodings, shared by the client and the daemons."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.generated import common_pb2

PROTOCOL_VERSION = 1
MIN_HASH_BYTES = 8
MAX_HASH_BYTES = 32
MAX_BANDS = 4
# An offset's high bits say which of a node's pools it is in. The host pool is number 0.
POOL_SHIFT = 52
DOMAINS = ("target", "draft")
MAX_REQUEST_PAGES = 1 << 18
MAX_SHARDS = 1024
# Different shards on one node, over all of its namespaces.
MAX_NODE_SHARDS = 4096
MAX_IDENTITY_BYTES = 1 << 16
MAX_HINT_BYTES = 2 << 20
MAX_MESSAGE_BYTES = 64 << 20
MAX_TIMEOUT_S = 3600
MAX_PIN_S = 30 * 86400
# Operations that one client may have in flight.
MAX_OPERATIONS = 4096
# The pages that those may name together, or one control call over all of its shelves.
MAX_QUEUED_PAGES = 1 << 22

# For a channel to a router, whose machine may vanish without closing it.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 2500),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Shared subchannels would carry their reconnect back-off into each new attempt.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]

Integers: TypeAlias = NDArray[np.int64]
Digests: TypeAlias = NDArray[np.uint64]
Flags: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]

_DIGEST = np.dtype("<u8")
_INTEGER = np.dtype("<i8")
_HASH_TYPES = {length: np.dtype(f"V{length}") for length in range(MIN_HASH_BYTES, MAX_HASH_BYTES + 1)}


def unix_target(path: Path) -> str:
    """gRPC reads a target as a URI."""
    return f"unix:{quote(os.fsencode(path))}"


def pack(values: NDArray[Any]) -> bytes:
    return values.astype(_DIGEST, copy=False).tobytes()


def unpack_digests(packed: bytes) -> Digests:
    return _unpack(packed, _DIGEST)


def unpack_integers(packed: bytes) -> Integers:
    return _unpack(packed, _INTEGER)


def check_hashes(hashes: Sequence[bytes]) -> list[bytes]:
    """Returns a private copy of a caller's hashes, or raises ValueError."""
    if isinstance(hashes, (bytes, str)) or not hasattr(hashes, "__iter__"):
        raise ValueError(f"hashes must be a list of bytes, not {type(hashes).__name__}")
    checked = list(hashes)
    _check_page_count(len(checked))
    if not checked or (kernel.INSTRUCTION_SETS and kernel.extension.are_plain_hashes(checked)):
        return checked
    # Counting in a list takes half as long as making a set.
    if list(map(type, checked)).count(bytes) < len(checked):
        for kind in set(map(type, checked)):
            if not issubclass(kind, bytes | bytearray | memoryview):
                raise ValueError(f"each page hash must be bytes, not {kind.__name__}")
        checked = list(map(bytes, checked))
    lengths = list(map(len, checked))
    _check_hash_length(lengths[0])
    if lengths.count(lengths[0]) < len(checked):
        for length in (lengths := sorted(set(lengths))):
            _check_hash_length(length)
        raise ValueError(f"the page hashes of one request must have one length, not {lengths} bytes")
    _check_distinct(checked)
    return checked


def join_hashes(hashes: Sequence[bytes]) -> common_pb2.PageHashes:
    fill_hashes(message := common_pb2.PageHashes(), hashes)
    return message


def fill_hashes(message: common_pb2.PageHashes, hashes: Sequence[bytes]) -> None:
    message.hash_bytes = len(hashes[0]) if hashes else MIN_HASH_BYTES
    message.joined = b"".join(hashes)


def count_hashes(joined: bytes, length: int) -> int:
    _check_hash_length(length)
    if len(joined) % length:
        raise ValueError(f"{len(joined)} bytes are not a whole number of {length}-byte page hashes")
    _check_page_count(len(joined) // length)
    return len(joined) // length


def split_hashes(message: common_pb2.PageHashes) -> list[bytes]:
    length = message.hash_bytes
    joined = message.joined
    count_hashes(joined, length)
    hashes: list[bytes] = np.frombuffer(joined, _HASH_TYPES[length]).tolist()
    _check_distinct(hashes)
    return hashes


def leading_true(flags: Flags) -> int:
    return first_false if (first_false := flags.tobytes().find(0)) >= 0 else len(flags)


def runs(values: NDArray[Any], step: int) -> list[tuple[int, int]]:
    """Cuts `values` into the longest (start, stop) ranges that rise by exactly `step`."""
    if len(values) < 2:
        return [(0, 1)] * len(values)
    cuts = ((values[1:] - values[:-1] != step).nonzero()[0] + 1).tolist()
    return list(zip([0, *cuts], [*cuts, len(values)], strict=True))


def _unpack(packed: bytes, word: np.dtype[Any]) -> NDArray[Any]:
    if len(packed) % 8:
        raise ValueError(f"a packed array has {len(packed)} bytes, which is not a multiple of 8")
    return np.frombuffer(packed, word)


def _check_hash_length(length: int) -> None:
    if not MIN_HASH_BYTES <= length <= MAX_HASH_BYTES:
        raise ValueError(f"a page hash must have {MIN_HASH_BYTES} to {MAX_HASH_BYTES} bytes, not {length}")


def _check_page_count(pages: int) -> None:
    if pages > MAX_REQUEST_PAGES:
        raise ValueError(f"{pages} pages exceed the limit of {MAX_REQUEST_PAGES} for one request")


def _check_distinct(hashes: list[bytes]) -> None:
    if len(set(hashes)) < len(hashes):
        raise ValueError("a page hash repeats within one request; each must name a whole prefix")
