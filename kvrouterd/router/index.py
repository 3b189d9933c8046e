"""Router keys, and who holds each. No I/O and no clock."""

from collections.abc import Iterator
from itertools import groupby, repeat

from kvrouterd_client._wire import Digests


class Index:
    """A holder is a small integer. Keys have no parent links, so holes and any order of arrival are fine."""

    def __init__(self) -> None:
        self._holder_bits_by_key: dict[int, int] = {}
        self._keys_by_holder: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return len(self._holder_bits_by_key)

    def add_holder(self) -> int:
        holder = next(n for n in range(len(self._keys_by_holder) + 1) if n not in self._keys_by_holder)
        self._keys_by_holder[holder] = set()
        return holder

    def drop_holder(self, holder: int) -> None:
        self._clear(holder, self._keys_by_holder.pop(holder))

    def add(self, holder: int, keys: Digests) -> None:
        added, bit, bits_by_key = keys.tolist(), 1 << holder, self._holder_bits_by_key
        self._keys_by_holder[holder].update(added)
        for key in added:
            bits_by_key[key] = bits_by_key.get(key, 0) | bit

    def remove(self, holder: int, keys: Digests) -> None:
        removed = self._keys_by_holder[holder].intersection(keys.tolist())
        self._keys_by_holder[holder] -= removed
        self._clear(holder, removed)

    def match(self, keys: Digests) -> dict[int, list[int]]:
        """For each holder, the positions that it holds: the start and the end of each run, in turn."""
        runs_by_holder: dict[int, list[int]] = {}
        start = 0
        for bits, run in groupby(map(self._holder_bits_by_key.get, keys.tolist(), repeat(0))):
            end = start + len(list(run))
            for holder in _set_bits(bits):
                runs = runs_by_holder.setdefault(holder, [])
                if runs and runs[-1] == start:
                    runs[-1] = end
                else:
                    runs += (start, end)
            start = end
        return runs_by_holder

    def _clear(self, holder: int, keys: set[int]) -> None:
        others, bits_by_key = ~(1 << holder), self._holder_bits_by_key
        for key in keys:
            if bits := bits_by_key[key] & others:
                bits_by_key[key] = bits
            else:
                del bits_by_key[key]


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        highest = bits.bit_length() - 1
        yield highest
        bits ^= 1 << highest
