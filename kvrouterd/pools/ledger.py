"""The files that say which page is where in a pool, so that a later run can serve it.

`NAME.pages` is a 64-byte header, then records of the type `_RECORD`, in no order. The header holds
little-endian 64-bit words: the magic, the format version and the pool's id. A record is written once its page
is sealed, and zeroed before the page's space is reused. `NAME.shelves/` has a JSON file for each shelf that
the records name. Nothing is synced: a page is checked against its checksums whenever it is read.
"""

import json
import logging
import os
import shutil
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvrouterd.pools.folders import has_format
from kvrouterd.store.table import PageTable
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import (
    MAX_HASH_BYTES,
    MIN_HASH_BYTES,
    POOL_SHIFT,
    Digests,
    Integers,
    runs,
)

log = logging.getLogger(__name__)

MAGIC = int.from_bytes(b"KVRPAGES", "little")
FORMAT_VERSION = 1
_HEADER_BYTES = 64
_RECORD = np.dtype(
    [
        ("digest", "<u8"),  # Of the other words: see `_digests`.
        ("shelf", "<u8"),  # The first 8 bytes of its id.
        ("offset", "<i8"),
        ("rank", "<i8"),
        ("hash_bytes", "<u8"),
        ("page_hash", "V32"),
        ("checksums", "<u8", 4),
    ]
)
RECORD_BYTES = _RECORD.itemsize
_NO_RECORD = -1
# What reading damaged JSON can raise.
SHELF_ERRORS = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class Recovered(NamedTuple):
    """One shelf's pages, by ascending offset in their pool."""

    spec: ShelfSpec
    places: Integers
    offsets: Integers
    hashes: list[bytes]
    checksums: Digests
    ranks: Integers


def describe_shelf(spec: ShelfSpec) -> dict[str, Any]:
    return {"identity": spec.identity, "shard": spec.shard, "band_bytes": spec.band_bytes}


def parse_shelf(fields: Any) -> ShelfSpec:
    identity = dict(common_pb2.Identity(fields=dict(fields["identity"])).fields)
    shard = Shard.from_message(Shard(*fields["shard"]).to_message())
    return ShelfSpec(identity, shard, tuple(map(int, fields["band_bytes"])))


def delete_ledger(stem: Path) -> None:
    stem.with_suffix(".pages").unlink(missing_ok=True)
    shutil.rmtree(stem.with_suffix(".shelves"), ignore_errors=True)


class Ledger:
    """`run` does each write, in order, at once or on a thread. It deals with OSError."""

    def __init__(
        self, stem: Path, pool_id: int, run: Callable[[Callable[[], object]], object], max_records: int
    ) -> None:
        path, self._shelves = stem.with_suffix(".pages"), stem.with_suffix(".shelves")
        self.path = path
        header = _header(pool_id)
        data = path.read_bytes() if path.exists() else b""
        if not (data and has_format(path, data, MAGIC, FORMAT_VERSION) and data.startswith(header)):
            delete_ledger(stem)
            path.write_bytes(data := header)
        self._shelves.mkdir(exist_ok=True)
        self._descriptor = os.open(path, os.O_RDWR)
        self._run, self._max_records = run, max_records
        self._records = min((len(data) - _HEADER_BYTES) // RECORD_BYTES, max_records)
        os.ftruncate(self._descriptor, _HEADER_BYTES + self._records * RECORD_BYTES)
        self._stored = np.frombuffer(data, _RECORD, self._records, _HEADER_BYTES)
        self._free_places: list[int] = []
        self._place_by_row = np.zeros(0, np.int32)
        self._pages_by_shelf: Counter[int] = Counter()

    def read(self, capacity_bytes: int) -> Iterator[Recovered]:
        """The pages that lie within the pool and overlap no other. Pass those that are wanted to `adopt`."""
        stored, specs = self._stored, self._read_specs()
        keys, shelves = np.unique(stored["shelf"], return_inverse=True)
        sizes = [specs[key].page_bytes if key in specs else 0 for key in keys.tolist()]
        page_bytes = np.array(sizes, np.int64)[shelves]
        sound = (stored["digest"] == _digests(stored)) & (page_bytes > 0)
        sound &= (stored["hash_bytes"] >= MIN_HASH_BYTES) & (stored["hash_bytes"] <= MAX_HASH_BYTES)
        sound &= (stored["offset"] >= 0) & (stored["offset"] <= capacity_bytes - page_bytes)
        sound &= (stored["rank"] >= 0) & (stored["rank"] < 1 << 62)
        places = np.flatnonzero(sound)
        places = places[np.argsort(stored["offset"][places])]
        starts = stored["offset"][places]
        ends = starts + page_bytes[places]
        alone = np.ones(len(places), np.bool_)
        alone[1:] &= starts[1:] >= np.maximum.accumulate(ends)[:-1]
        alone[:-1] &= ends[:-1] <= starts[1:]
        places = places[alone]
        places = places[np.argsort(shelves[places], kind="stable")]
        for start, stop in runs(shelves[places], 0):
            records = stored[own := places[start:stop]]
            spec = specs[int(records["shelf"][0])]
            padded = zip(records["page_hash"].tolist(), records["hash_bytes"].tolist(), strict=True)
            hashes = [page_hash[:length] for page_hash, length in padded]
            checksums = records["checksums"][:, : len(spec.band_bytes)]
            yield Recovered(spec, own, records["offset"], hashes, checksums, records["rank"])

    def adopt(self, spec: ShelfSpec, rows: Integers, places: Integers) -> None:
        self._cover(rows)
        self._place_by_row[rows] = places
        self._pages_by_shelf[_key(spec)] += len(rows)

    def finish_reading(self) -> int:
        """Erases what was not adopted. Returns how many records that was."""
        free = np.ones(self._records, np.bool_)
        free[self._place_by_row[self._place_by_row != _NO_RECORD]] = False
        self._free_places = np.flatnonzero(free)[::-1].tolist()
        unwanted = np.flatnonzero(free & (self._stored["digest"] != 0))
        self._run(partial(self._write, unwanted, np.zeros(len(unwanted), _RECORD)))
        wanted = {f"{key:016x}.json" for key in self._pages_by_shelf}
        for path in self._shelves.iterdir():
            if path.name not in wanted:
                path.unlink()
        self._stored = np.zeros(0, _RECORD)
        return len(unwanted)

    def add(self, spec: ShelfSpec, table: PageTable, rows: Integers) -> None:
        self._cover(rows)
        rows = rows[table.durable[rows] & (self._place_by_row[rows] == _NO_RECORD)]
        if not len(rows := rows[: len(self._free_places) + self._max_records - self._records]):
            return
        if (key := _key(spec)) not in self._pages_by_shelf:
            text = json.dumps(describe_shelf(spec))
            self._run(partial(self._shelf_path(key).write_text, text))
        hashes, records = table.page_hash[rows].tolist(), np.zeros(len(rows), _RECORD)
        records["shelf"], records["rank"], records["checksums"] = key, table.rank[rows], table.checksums[rows]
        records["offset"] = table.offset[rows] % (1 << POOL_SHIFT)
        records["hash_bytes"], records["page_hash"] = (
            list(map(len, hashes)),
            np.array(hashes, "S32").view("V32"),
        )
        records["digest"] = _digests(records)
        reused = self._free_places[-len(rows) :]
        del self._free_places[-len(rows) :]
        places = np.sort([*reused, *range(self._records, self._records + len(rows) - len(reused))])
        self._records += len(rows) - len(reused)
        self.adopt(spec, rows, places)
        self._run(partial(self._write, places, records))

    def remove(self, spec: ShelfSpec, rows: Integers) -> None:
        self._cover(rows)
        places = np.sort(self._place_by_row[rows])
        if not len(places := places[places != _NO_RECORD]):
            return
        self._place_by_row[rows] = _NO_RECORD
        self._free_places += places.tolist()
        self._run(partial(self._write, places, np.zeros(len(places), _RECORD)))
        self._pages_by_shelf[key := _key(spec)] -= len(places)
        if not self._pages_by_shelf[key]:
            del self._pages_by_shelf[key]
            self._run(partial(self._shelf_path(key).unlink, missing_ok=True))

    def save_ranks(self, table: PageTable) -> None:
        """A record has its page's rank when it was added. This brings all up to date, for a stop."""
        rows = np.flatnonzero(self._place_by_row != _NO_RECORD)
        places = self._place_by_row[rows]

        def write() -> None:
            with open(self._descriptor, "rb", closefd=False) as file:
                file.seek(_HEADER_BYTES)
                data = file.read().ljust(self._records * RECORD_BYTES, b"\0")
            records = np.frombuffer(data, _RECORD, self._records).copy()
            # One whose write failed stays torn.
            is_sound = records["digest"] == _digests(records)
            records["rank"][places] = table.rank[rows]
            records["digest"] = _digests(records) * is_sound
            self._write(np.arange(len(records)), records)

        self._run(write)

    def replace(self, pool_id: int, places: Integers, offsets: Integers) -> None:
        """After `read`: leaves only these records, with their offsets in another pool."""
        records = self._stored[places]
        records["offset"] = offsets
        records["digest"] = _digests(records)
        os.ftruncate(self._descriptor, 0)
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(_header(pool_id) + records.tobytes())

    def close(self) -> None:
        os.close(self._descriptor)

    def _cover(self, rows: Integers) -> None:
        if len(rows) and (short := int(rows.max()) + 1 - len(self._place_by_row)) > 0:
            added = np.full(max(short, len(self._place_by_row) // 4), _NO_RECORD, np.int32)
            self._place_by_row = np.concatenate([self._place_by_row, added])

    def _write(self, places: Integers, records: Any) -> None:
        data = memoryview(records.view(np.uint8))
        for start, stop in runs(places, 1):
            position = _HEADER_BYTES + int(places[start]) * RECORD_BYTES
            os.pwrite(self._descriptor, data[start * RECORD_BYTES : stop * RECORD_BYTES], position)

    def _shelf_path(self, key: int) -> Path:
        return self._shelves / f"{key:016x}.json"

    def _read_specs(self) -> dict[int, ShelfSpec]:
        """A file that has changed gives another id, which no record names."""
        specs = {}
        for path in self._shelves.iterdir():
            try:
                spec = parse_shelf(json.loads(path.read_bytes()))
                specs[_key(spec)] = spec
            except SHELF_ERRORS:
                log.warning("%s is damaged, so its pages are dropped", path)
        return specs


def _header(pool_id: int) -> bytes:
    return struct.pack("<QQQ", MAGIC, FORMAT_VERSION, pool_id).ljust(_HEADER_BYTES, b"\0")


def _key(spec: ShelfSpec) -> int:
    return int.from_bytes(spec.id[:8], "little")


def _digests(records: Any) -> Digests:
    """Catches a torn record: the magic, plus word i times the magic to the power i, modulo 2**64."""
    words = records.view("<u8").reshape(len(records), RECORD_BYTES // 8)[:, 1:]
    digests: Digests = words @ np.cumprod(np.full(words.shape[1], MAGIC, np.uint64)) + np.uint64(MAGIC)
    return digests
