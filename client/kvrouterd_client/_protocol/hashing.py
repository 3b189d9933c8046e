"""Page hashes for engines that bring none."""

import hashlib
from typing import Any

import numpy as np

from kvrouterd_client._protocol.arguments import integer, integers


def page_hashes(token_ids: Any, page_tokens: int, salt: bytes = b"") -> list[bytes]:
    """Returns one 32-byte hash for each full page of `token_ids`, a list or a 1-D array.

    The algorithm is fixed. The chain starts at SHA-256(b"kvrouterd.page.v1" + salt). Each page's hash
    is SHA-256 of the hash before it, then its tokens as little-endian unsigned 32-bit integers.
    Put whatever else changes the KV, such as an adapter or an image, in `salt`.
    """
    page_bytes = 4 * integer("page_tokens", page_tokens, minimum=1)
    if not isinstance(salt, bytes):
        raise ValueError(f"salt must be bytes, not {type(salt).__name__}")
    tokens = integers("token_ids", token_ids)
    if len(tokens) and (tokens.min() < 0 or tokens.max() > np.iinfo(np.uint32).max):
        raise ValueError("each token id must be between 0 and 2**32 - 1")
    packed = tokens.astype("<u4").tobytes()
    parent = hashlib.sha256(b"kvrouterd.page.v1" + salt).digest()
    hashes = []
    for end in range(page_bytes, len(packed) + 1, page_bytes):
        parent = hashlib.sha256(parent + packed[end - page_bytes : end]).digest()
        hashes.append(parent)
    return hashes
