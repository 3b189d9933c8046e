"""Who holds which pages of a query, as a matrix of bits. No step runs in Python once for each page.

The steps that touch every holder are native where the extension was built. Their reference is numpy's.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrouterd.router.table import Values
from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.wire import Flags, Integers

# A row has a bit for each run of pages, in 64-bit words.
Rows = NDArray[np.uint64]


class Matches(NamedTuple):
    """A query is cut into runs of pages with the same holders. A long prompt has few, so rows are short."""

    # Those with any page, ascending.
    holders: Integers
    # Where each run starts, and then the query's length.
    cuts: Integers
    # The runs that each holder has.
    rows: Rows


def matches_of(numbers: Values, sets: list[bytes], live: bytes) -> Matches:
    """Page i is held by those of `sets[numbers[i]]` that are in `live`. A set is a little-endian number."""
    if kernel.INSTRUCTION_SETS:
        holder_bytes, cut_bytes, row_bytes = kernel.extension.holders_of_runs(numbers, sets, live)
        cuts = np.frombuffer(cut_bytes, np.int64)
        rows = np.ndarray((len(holder_bytes) // 8, _words(cuts)), np.uint64, row_bytes)
        return Matches(np.frombuffer(holder_bytes, np.int64), cuts, rows)
    is_cut = np.ones(len(numbers) + 1, np.bool_)
    is_cut[1:-1] = numbers[1:] != numbers[:-1]
    cuts = is_cut.nonzero()[0]
    joined = b"".join(
        [sets[each][: len(live)].ljust(len(live), b"\0") for each in numbers[cuts[:-1]].tolist()]
    )
    packed = np.frombuffer(joined, np.uint8).reshape(len(cuts) - 1, len(live)) & np.frombuffer(live, np.uint8)
    flags = np.unpackbits(packed, axis=1, bitorder="little").view(np.bool_)
    holders = np.flatnonzero(flags.any(axis=0))
    return Matches(holders, cuts, pack_rows(flags.T[holders]))


def empty_rows(count: int, cuts: Integers) -> Rows:
    return np.zeros((count, _words(cuts)), np.uint64)


def pack_rows(flags: Flags) -> Rows:
    rows = np.zeros((len(flags), max(1, -(-flags.shape[1] // 64))), np.uint64)
    packed = np.packbits(flags, axis=1, bitorder="little")
    rows.view(np.uint8)[:, : packed.shape[1]] = packed
    return rows


def merge_rows(target: Rows, places: Integers, rows: Rows, cuts: Integers) -> None:
    """Adds row i to `target[places[i]]`. `cuts` says at which of the target's runs each run starts."""
    if kernel.INSTRUCTION_SETS:
        kernel.extension.merge_rows(target, places, rows, cuts)
    else:
        np.bitwise_or.at(target, places, pack_rows(_flags(rows, cuts).repeat(np.diff(cuts), axis=1)))


def count_pages(rows: Rows, cuts: Integers) -> Integers:
    """Two rows of numbers: the leading pages of each of `rows`, and its pages in all."""
    if kernel.INSTRUCTION_SETS:
        return np.ndarray((2, len(rows)), np.int64, kernel.extension.count_pages(rows, cuts))
    counts = np.zeros((2, len(rows)), np.int64)
    used = rows.any(axis=1)
    flags = _flags(rows[used], cuts)
    counts[0, used] = cuts[np.logical_and.accumulate(flags, axis=1).sum(axis=1)]
    counts[1, used] = flags @ np.diff(cuts)
    return counts


def page_runs(rows: Rows, cuts: Integers) -> list[tuple[int, ...]]:
    """For each row, the start and the end of each stretch of its pages, in turn."""
    page_at, known = cuts.tolist(), {}
    joined, row_bytes = rows.tobytes(), 8 * rows.shape[1]
    packed = [joined[start : start + row_bytes] for start in range(0, len(joined), row_bytes)]
    for row in set(packed):
        bits = int.from_bytes(row, "little")
        known[row] = tuple(map(page_at.__getitem__, set_bits(bits ^ (bits << 1))))
    return list(map(known.__getitem__, packed))


def page_bits(rows: Rows, cuts: Integers) -> list[int]:
    """For each row, a number whose bit i is set if it has page i."""
    runs = page_runs(rows, cuts)
    known = {
        each: sum(1 << end for end in each[1::2]) - sum(1 << start for start in each[::2])
        for each in set(runs)
    }
    return list(map(known.__getitem__, runs))


def by_holder(matches: Matches) -> dict[int, int]:
    """Each holder's pages, as bits."""
    return dict(zip(matches.holders.tolist(), page_bits(matches.rows, matches.cuts), strict=True))


def set_bits(bits: int) -> list[int]:
    """Ascending."""
    if bits.bit_count() > 16:
        packed = np.frombuffer(bits.to_bytes(-(-bits.bit_length() // 8), "little"), np.uint8)
        return list(np.unpackbits(packed, bitorder="little").nonzero()[0].tolist())
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found[::-1]


def leading_ones(bits: int) -> int:
    return (~bits & (bits + 1)).bit_length() - 1


def _words(cuts: Integers) -> int:
    return (len(cuts) + 62) // 64 or 1


def _flags(rows: Rows, cuts: Integers) -> Flags:
    return np.unpackbits(rows.view(np.uint8), axis=1, count=len(cuts) - 1, bitorder="little").view(np.bool_)
