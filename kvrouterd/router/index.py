"""Router keys, and who holds each. No I/O and no clock."""

from collections.abc import Iterable, Iterator

import numpy as np

from kvrouterd.router.matches import Matches, matches_of
from kvrouterd.router.table import Table, Values
from kvrouterd_client._protocol.wire import Digests

# Keys, and the holder bits that they gain and lose.
_Change = tuple[Digests, int, int]

_BATCH_KEYS = 2048
# Changes of the same keys take a round each.
_BATCH_CHANGES = 32
_SWEEP_SETS = 512
_SWEEP_BUCKETS = 512
_ONE = np.uint64(1)


class Index:
    """A holder is a small integer. Keys have no parent links, so holes and any order of arrival are fine.

    The table maps a key to the number of a set of holders. The pages of a prefix mostly share one set, so a
    page costs the same however many nodes there are, and a batch costs a few array operations. Those cost
    much the same for 64 keys as for 512, so small changes queue until there are enough, or somebody looks.
    """

    def __init__(self) -> None:
        self._pages = 0
        self._table = Table()
        # By set number: its holders, as the bytes of a number with their bits. Set 0 is that of absent keys.
        self._sets = [b""]
        self._key_counts = [0]
        self._set_numbers = {b"": 0}
        self._unused_sets: list[int] = []
        # A dropped holder stops being live at once, and its number is taken until it has been swept.
        self._live_bits = self._taken_bits = 0
        self._sweep: Iterator[None] | None = None
        self._queue: list[_Change] = []
        self._queued_keys = 0

    @property
    def pages(self) -> int:
        self.flush()
        return self._pages

    def add_holder(self) -> int:
        holder = (~self._taken_bits & (self._taken_bits + 1)).bit_length() - 1
        self._taken_bits |= 1 << holder
        self._live_bits |= 1 << holder
        return holder

    def drop_holder(self, holder: int) -> None:
        self.flush()
        self._live_bits &= ~(1 << holder)

    def add(self, holder: int, keys: Digests) -> None:
        self._enqueue(keys, 1 << holder, 0)

    def remove(self, holder: int, keys: Digests) -> None:
        self._enqueue(keys, 0, 1 << holder)

    def match(self, keys: Digests, lengths: Iterable[int]) -> list[Matches]:
        """Answers the queries of those lengths that `keys` is made of."""
        self.flush()
        numbers = self._table.find(np.maximum(keys, _ONE))[0]
        live = _packed(self._live_bits)
        answers, start = [], 0
        for length in lengths:
            answers.append(matches_of(numbers[start : start + length], self._sets, live))
            start += length
        return answers

    def sweep(self) -> bool:
        """Spends about a millisecond on freeing what dropped holders held. Returns whether work is left."""
        self.flush()
        if self._sweep is None and self._taken_bits != self._live_bits:
            self._sweep = self._sweep_steps(self._taken_bits & ~self._live_bits)
        if self._sweep and next(self._sweep, True):
            self._sweep = None
        return self._sweep is not None or self._taken_bits != self._live_bits

    def _enqueue(self, keys: Digests, added_bits: int, removed_bits: int) -> None:
        if len(keys):
            self._queue.append((keys, added_bits, removed_bits))
            self._queued_keys += len(keys)
            if self._queued_keys >= _BATCH_KEYS or len(self._queue) >= _BATCH_CHANGES:
                self.flush()

    def flush(self) -> None:
        """Applies the changes that are queued."""
        if changes := self._queue:
            self._queue, self._queued_keys = [], 0
            self._apply(changes)

    def _apply(self, changes: list[_Change]) -> None:
        # Key 0 marks an empty slot, so it counts as key 1. Like any collision, that can only cost a miss.
        keys = np.maximum(np.concatenate([change[0] for change in changes]), _ONE)
        lengths, ordered = [len(change[0]) for change in changes], np.sort(keys)
        if not np.count_nonzero(ordered[1:] == ordered[:-1]):
            self._apply_distinct(changes, keys, lengths)
            return
        # The table takes no key twice in a call, so each round applies the earliest change of each key.
        numbers = np.arange(len(changes)).repeat(lengths)
        while len(keys):
            _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
            is_later = numbers != numbers[firsts[kinds]]
            firsts.sort()
            self._apply_distinct(changes, keys[firsts], np.bincount(numbers[firsts]).tolist())
            keys, numbers = keys[is_later], numbers[is_later]

    def _apply_distinct(self, changes: list[_Change], keys: Digests, lengths: list[int]) -> None:
        """`keys` is made of that many of each leading change's."""
        old, places = self._table.find(keys)
        sets, repeats = [], []
        for (_, added_bits, removed_bits), stretches in zip(changes, _stretches(old, lengths), strict=False):
            for old_set, start, end in stretches:
                bits = (_bits(self._sets[old_set]) | added_bits) & ~removed_bits & self._live_bits
                sets.append(new_set := self._number_of(_packed(bits)))
                repeats.append(end - start)
                self._count(new_set, end - start)
                self._count(old_set, start - end)
        self._table.put(keys, old, places, np.array(sets, np.uint32).repeat(repeats))

    def _number_of(self, holders: bytes) -> int:
        if (number := self._set_numbers.get(holders)) is None:
            if not self._unused_sets:
                self._unused_sets.append(len(self._sets))
                self._sets.append(b"")
                self._key_counts.append(0)
            number = self._set_numbers[holders] = self._unused_sets.pop()
            self._sets[number] = holders
        return number

    def _count(self, number: int, keys: int) -> None:
        if number:
            self._key_counts[number] += keys
            self._pages += keys if self._sets[number] else 0
            if not self._key_counts[number]:
                self._rename(number, b"")
                self._unused_sets.append(number)

    def _rename(self, number: int, holders: bytes) -> None:
        """Two sets may come to have the same holders. Only one of them is handed out again."""
        if self._set_numbers.get(self._sets[number]) == number:
            del self._set_numbers[self._sets[number]]
        self._sets[number] = holders
        self._set_numbers.setdefault(holders, number)

    def _sweep_steps(self, dead_bits: int) -> Iterator[None]:
        emptied = []
        for number, bits in enumerate(map(_bits, self._sets)):
            if bits & dead_bits:
                self._rename(number, _packed(bits & ~dead_bits))
                if not bits & ~dead_bits:
                    self._pages -= self._key_counts[number]
                    emptied.append(number)
            if number % _SWEEP_SETS == _SWEEP_SETS - 1:
                yield
        self._taken_bits &= ~dead_bits
        # Set numbers are reused meanwhile, but writing a live key back unchanged does no harm.
        is_emptied = np.zeros(len(self._sets) + 1, np.bool_)
        is_emptied[emptied] = True
        bucket = 0
        while emptied and bucket < self._table.buckets:
            keys, sets = self._table.scan(bucket, bucket + _SWEEP_BUCKETS)
            doomed = is_emptied.take(sets, mode="clip").nonzero()[0]
            bucket = min(bucket + _SWEEP_BUCKETS, self._table.buckets)
            self._enqueue(keys[doomed[np.argsort(sets[doomed])]], 0, 0)
            self.flush()
            yield


def _stretches(sets: Values, lengths: Iterable[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Cuts `sets` into parts of those lengths, and each part into runs: (set, start in the part, end)."""
    cuts = iter([*((sets[1:] != sets[:-1]).nonzero()[0] + 1).tolist(), len(sets)])
    start = cut = 0
    for length in lengths:
        first, last, found = start, start + length, []
        while start < last:
            cut = cut if cut > start else next(cuts)
            end = cut if cut < last else last
            found.append((sets.item(start), start - first, end - first))
            start = end
        yield found


def _bits(holders: bytes) -> int:
    return int.from_bytes(holders, "little")


def _packed(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
