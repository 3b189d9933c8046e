"""Mooncake-format traces: a JSON object on each line, with `timestamp` in milliseconds and `hash_ids`."""

import codecs
import gzip
import io
import json
import math
import zlib
from pathlib import Path
from typing import NamedTuple

from kvrouterd_client._protocol.wire import check_hashes

_EXPECTED = (
    'A trace has one JSON object on each line, as in {"timestamp": 0, "hash_ids": [1, 2]}, '
    "and is plain text or compressed with gzip"
)


class Request(NamedTuple):
    time_s: float
    hashes: list[bytes]


class TraceError(Exception):
    pass


def read_trace(path: Path) -> list[Request]:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    encoding = "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    requests = []
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), encoding, errors="replace"), 1):
        try:
            if line.strip():
                requests.append(_request(line))
        except (ValueError, RecursionError) as error:
            cause = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise TraceError(f"{path}, line {number}: {cause}. {_EXPECTED}") from None
    if not any(request.hashes for request in requests):
        raise TraceError(f"{path} has no pages")
    return requests


def _request(line: str) -> Request:
    fields = json.loads(line)
    if not isinstance(fields, dict):
        raise ValueError("a request must be a JSON object")
    ids, time_ms = fields.get("hash_ids"), fields.get("timestamp")
    if not isinstance(ids, list) or not all(
        type(each) is int and -(1 << 63) <= each < 1 << 64 for each in ids
    ):
        raise ValueError("hash_ids must be a list of 64-bit integers")
    if not isinstance(time_ms, int | float) or not -math.inf < time_ms < 1e300:
        raise ValueError("timestamp must be a number of milliseconds")
    return Request(time_ms / 1000, check_hashes([(each % (1 << 64)).to_bytes(8, "little") for each in ids]))
