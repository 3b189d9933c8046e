"""A handoff's record: what one prefill rank says of its offer.

It travels as a page, so it is checksummed, claimed and found like any other. Its namespace has no model and
no layout, so that a decoder which differs in those can read it and say how.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from kvrouterd_client._layout.group import Group
from kvrouterd_client._layout.layout import Layout, Leg
from kvrouterd_client._protocol.identity import Shard, digest

FORMAT_VERSION = 1
MAX_METADATA_BYTES = 4096
_PAGE_BYTES = 32 << 10


@dataclass(frozen=True)
class Record:
    """The length, position, metadata and layout of one rank's offer."""

    offer_id: int
    tokens: int
    position: int
    metadata_version: int
    metadata_hex: str
    identity: dict[str, str]
    shard_identity: dict[str, str]

    def encode(self) -> bytes:
        encoded = json.dumps({"format": FORMAT_VERSION, **asdict(self)}).encode()
        if len(encoded) > _PAGE_BYTES:
            raise ValueError(
                f"the model's name and layout do not fit a handoff record of {_PAGE_BYTES} bytes"
            )
        return encoded

    @classmethod
    def decode(cls, page: bytes) -> "Record":
        """Raises ValueError, naming the cause."""
        try:
            fields: Any = json.loads(page)
        except RecursionError:
            raise ValueError("the record is nested too deeply") from None
        if (version := fields.get("format") if isinstance(fields, dict) else None) != FORMAT_VERSION:
            raise ValueError(f"the record's format is {version!r}, and this client reads {FORMAT_VERSION}")
        del fields["format"]
        try:
            record = cls(**fields)
        except TypeError as error:
            raise ValueError(f"the record is malformed: {error}") from None
        numbers = record.offer_id, record.tokens, record.position, record.metadata_version
        others = record.metadata_hex, record.identity, record.shard_identity
        if not all(isinstance(each, int) and 0 <= each < 1 << 64 for each in numbers) or (
            list(map(type, others)) != [str, dict, dict]
        ):
            raise ValueError("the record is malformed: a field has the wrong type")
        return record

    def page_hashes(self, pages: int) -> list[bytes]:
        """Random for each offer, so that a request id which is used again never finds old pages."""
        prefix = b"handoff:" + self.offer_id.to_bytes(8, "little")
        return [prefix + page.to_bytes(4, "little") for page in range(pages)]


class RecordPage:
    """The memory and the shelf of one prefill rank's record."""

    def __init__(self, layout: Layout, request_id: str, rank: int = 0, ranks: int = 1) -> None:
        self.name = digest([layout.identity["domain"], request_id])
        self._memory = np.full((1, 1, _PAGE_BYTES), ord(" "), np.uint8)
        names = {"model": "handoff records", "tenant": layout.identity["tenant"]}
        self.layout = Layout([Group([self._memory], replicated=True)], names, page_tokens=1)
        (leg,) = self.layout.own_legs([self.name], [np.zeros(1, np.int64)], tokens=1)
        self.leg: Leg = replace(leg, spec=replace(leg.spec, shard=Shard(0, rank, ranks)))

    def write(self, record: Record) -> None:
        encoded = record.encode()
        self._memory[0, 0, : len(encoded)] = np.frombuffer(encoded, np.uint8)

    def read(self) -> Record:
        return Record.decode(self._memory.tobytes())
