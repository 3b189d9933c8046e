"""A hash table from 64-bit keys to 32-bit values, in arrays. It works on batches, and grows in steps."""

import contextlib
import ctypes
import mmap
import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.wire import Digests, Integers

Values = NDArray[np.uint32]

# A bucket is one cache line of keys, so a lookup is one gather and one comparison.
_SLOTS = 8
_MAX_KEYS_PER_BUCKET = 5
_FIRST_BUCKETS = 1 << 8
_SPLIT_BUCKETS = 1 << 10
_HUGE_PAGE_BUCKETS = 1 << 15
_MAP_NORESERVE, _MADV_POPULATE_WRITE = 0x4000, 23
_NO_PLACE = -1
# Times a word whose only 1 is in byte i, it has i as its top byte.
_SLOT_NUMBERS = 0x0001020304050607


class Table:
    """Keys must be distinct within a call, well mixed, and not 0. A value of 0 means that a key is absent.

    The arrays are reserved at their largest and touched only as they fill, so the table doubles in place:
    each insert splits a few buckets (linear hashing). Keys that find their bucket full spill to dicts.
    Buckets are read and written by the native extension where it was built, and otherwise by numpy.
    """

    def __init__(self) -> None:
        self.size = 0
        # As many buckets as this machine's memory could hold, at 128 bytes each.
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._max_buckets = 1 << ((memory_bytes // 128).bit_length() - 1)
        self._keys = _reserve(self._max_buckets, _SLOTS, np.uint64)
        self._values = _reserve(self._max_buckets, _SLOTS, np.uint32)
        self._has_spill = _reserve(self._max_buckets, 1, np.bool_)
        self._key_rows, self._value_rows = self._keys.reshape(-1, _SLOTS), self._values.reshape(-1, _SLOTS)
        self._arrays = (self._keys, self._values, self._has_spill)
        # By bucket, then key. In many parts, because a large dict stalls when it grows.
        self._spills: list[dict[int, dict[int, int]]] = [{} for _ in range(_FIRST_BUCKETS)]
        # Buckets below `_split` have been divided between themselves and `_round` further on.
        self._round, self._split = _FIRST_BUCKETS, 0

    @property
    def buckets(self) -> int:
        return self._round + self._split

    def find(self, keys: Digests) -> tuple[Values, Integers]:
        """Returns each key's value, and its place for a `put` that follows at once."""
        if kernel.INSTRUCTION_SETS:
            values, places = np.empty(len(keys), np.uint32), np.empty(len(keys), np.int64)
            spilled = kernel.extension.find_keys(self._arrays, self._round, self._split, keys, values, places)
        else:
            values, places, spilled = self._find_with_numpy(keys)
        for position in spilled:
            key = keys.item(position)
            bucket = self._bucket_of(key)
            if value := self._spills[bucket % _FIRST_BUCKETS][bucket].get(key):
                values[position] = value
        return values, places

    def put(self, keys: Digests, old: Values, places: Integers, new: Values) -> None:
        """Takes what `find` returned. A new value of 0 deletes."""
        self._write(keys, old, places, new)
        self.size += int(np.count_nonzero(new)) - int(np.count_nonzero(old))
        for _ in range(1 + len(keys) // _SPLIT_BUCKETS):
            if self._split or (
                self.size > _MAX_KEYS_PER_BUCKET * self._round and self._round < self._max_buckets
            ):
                self._split_some()

    def scan(self, first_bucket: int, end_bucket: int) -> tuple[Digests, Values]:
        """The entries of some buckets. Growth only ever moves a key to a later bucket."""
        keys, values = (
            self._key_rows[first_bucket:end_bucket].ravel(),
            self._value_rows[first_bucket:end_bucket].ravel(),
        )
        used = keys.nonzero()[0]
        spilled_keys, spilled_values = self._spilled(first_bucket, end_bucket)
        return np.concatenate([keys[used], spilled_keys]), np.concatenate([values[used], spilled_values])

    def _bucket_of(self, key: int) -> int:
        bucket = key & (self._round - 1)
        return key & (2 * self._round - 1) if bucket < self._split else bucket

    def _buckets_of(self, keys: Digests) -> Integers:
        signed = keys.view(np.int64)
        buckets = signed & (self._round - 1)
        return (
            np.where(buckets < self._split, signed & (2 * self._round - 1), buckets)
            if self._split
            else buckets
        )

    def _find_with_numpy(self, keys: Digests) -> tuple[Values, Integers, list[int]]:
        """Also returns the positions of the keys that may have spilled."""
        buckets = self._buckets_of(keys)
        # A word for each key, with a 1 in the byte of the slot that has it.
        hits = (self._key_rows.take(buckets, 0).ravel() == keys.repeat(_SLOTS)).view(np.int64)
        places = (buckets << 3) | (hits * _SLOT_NUMBERS >> 56)
        values, missed = self._values.take(places), (hits == 0).nonzero()[0]
        values[missed], places[missed] = 0, _NO_PLACE
        return values, places, missed[self._has_spill.take(buckets.take(missed))].tolist()

    def _write(self, keys: Digests, old: Values, places: Integers, new: Values) -> None:
        if kernel.INSTRUCTION_SETS:
            spilled = kernel.extension.put_keys(
                self._arrays, self._round, self._split, keys, old, places, new
            )
            if spilled:
                self._spill(keys.take(spilled), new.take(spilled))
            return
        if len(present := old.nonzero()[0]):
            is_spilled = places.take(present) == _NO_PLACE
            placed = present[~is_spilled]
            self._values[places[placed]] = new[placed]
            self._keys[places[placed[new[placed] == 0]]] = 0
            self._spill(keys[present[is_spilled]], new[present[is_spilled]])
        fresh = (old == 0) & (new != 0)
        self._insert_with_numpy(keys[fresh], new[fresh])

    def _insert_with_numpy(self, keys: Digests, values: Values) -> None:
        while len(keys):
            buckets = self._buckets_of(keys)
            places = (buckets << 3) | self._key_rows.take(buckets, 0).argmin(1)
            occupants = self._keys.take(places)
            if len(full := occupants.nonzero()[0]):
                self._spill(keys.take(full), values.take(full))
                fits = np.logical_not(occupants)
                keys, values, places = keys[fits], values[fits], places[fits]
            # Where two keys chose one slot, the one that does not read itself back tries again.
            self._keys[places] = keys
            lost = self._keys.take(places) != keys
            if not np.count_nonzero(lost):
                self._values[places] = values
                return
            self._values[places[~lost]] = values[~lost]
            keys, values = keys[lost], values[lost]

    def _spill(self, keys: Digests, values: Values) -> None:
        has_spill = self._has_spill.data
        for key, value in zip(keys.tolist(), values.tolist(), strict=True):
            bucket = self._bucket_of(key)
            spills = self._spills[bucket % _FIRST_BUCKETS]
            if not value:
                del spills[bucket][key]
                if not spills[bucket]:
                    del spills[bucket]
                    has_spill[bucket] = False
            elif has_spill[bucket]:
                spills[bucket][key] = value
            else:
                spills[bucket], has_spill[bucket] = {key: value}, True

    def _spilled(self, first_bucket: int, end_bucket: int, remove: bool = False) -> tuple[Digests, Values]:
        entries: dict[int, int] = {}
        for bucket in (first_bucket + self._has_spill[first_bucket:end_bucket].nonzero()[0]).tolist():
            spills = self._spills[bucket % _FIRST_BUCKETS]
            entries |= spills.pop(bucket) if remove else spills[bucket]
        if remove:
            self._has_spill[first_bucket:end_bucket] = False
        return np.array(list(entries), np.uint64), np.array(list(entries.values()), np.uint32)

    def _split_some(self) -> None:
        start, end = self._split, min(self._split + _SPLIT_BUCKETS, self._round)
        low, high = slice(start, end), slice(self._round + start, self._round + end)
        moves = (self._key_rows[low] & np.uint64(self._round)) != 0
        for rows in (self._key_rows, self._value_rows):
            rows[high] = rows[low] * moves
            rows[low] ^= rows[high]
        keys, values = self._spilled(start, end, remove=True)
        self._round, self._split = (2 * self._round, 0) if end == self._round else (self._round, end)
        self._write(keys, np.zeros_like(values), np.full(len(keys), _NO_PLACE), values)
        if not self.buckets % _HUGE_PAGE_BUCKETS:
            ahead = slice(self.buckets + _HUGE_PAGE_BUCKETS, self.buckets + 2 * _HUGE_PAGE_BUCKETS)
            threading.Thread(target=_fault_in, args=(self._key_rows[ahead], self._value_rows[ahead])).start()


def _fault_in(*arrays: NDArray[Any]) -> None:
    """The first touch of a huge page takes milliseconds. Through ctypes, that does not hold the GIL."""
    for array in arrays:
        address, size_bytes = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        ctypes.CDLL(None).madvise(address, size_bytes, _MADV_POPULATE_WRITE)


def _reserve(buckets: int, slots: int, dtype: type[np.generic]) -> NDArray[Any]:
    bucket_bytes = slots * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, buckets * bucket_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    memory.madvise(mmap.MADV_DONTDUMP)
    # Huge pages only where `_fault_in` gets to them first.
    with contextlib.suppress(OSError, ValueError):  # A kernel without huge pages.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        if slots == _SLOTS:
            memory.madvise(mmap.MADV_HUGEPAGE, 2 * _HUGE_PAGE_BUCKETS * bucket_bytes)
    return np.frombuffer(memory, dtype)
