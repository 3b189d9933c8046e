"""The native extension, from client/kernel. An argument that is out of bounds raises ValueError."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, the best first."""

def layout(bands: tuple[tuple[NDArray[Any] | int, ...], ...], /) -> object:
    """For each band, its tensors [slot, ...] and the sizes of the gaps between them. It keeps the tensors."""

def copy(
    instruction_set: str,
    layout: object,
    action: int,
    first_band: int,
    bands: int,
    pool: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    slots: NDArray[np.int64],
    digests: NDArray[np.uint64],
    stop: NDArray[np.uint8],
    threads: int,
    /,
) -> int:
    """Hashes bands of pages into `digests`. Returns how many leading pages it did.

    `action` 1 also copies them to their slots, and 2 from them. It ends early once `stop[0]` is set.
    Past 2 MiB it gives up the GIL.
    """

def are_plain_hashes(hashes: list[Any], /) -> bool:
    """True only if all are `bytes`, of one permitted length, and distinct. Rarely it is False even so."""

def pack_plain_slots(slots: list[Any], slot_count: int, /) -> bytearray | None:
    """As 64-bit integers, only if all are `int`, in range and distinct. Rarely it is None even so."""

def router_keys(hashes: list[bytes], namespace: bytes, /) -> bytearray:
    """As 64-bit integers."""

# The router's steps. Each has a plain twin in kvrouterd/router, which says more.

def find_keys(
    table: tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.bool_]],
    round: int,
    split: int,
    keys: NDArray[np.uint64],
    values: NDArray[np.uint32],
    places: NDArray[np.int64],
    /,
) -> list[int]:
    """Fills `values` and `places`. Returns the positions of the keys that may have spilled."""

def put_keys(
    table: tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.bool_]],
    round: int,
    split: int,
    keys: NDArray[np.uint64],
    values: NDArray[np.uint32],
    places: NDArray[np.int64],
    new_values: NDArray[np.uint32],
    /,
) -> list[int]:
    """Takes what `find_keys` gave. Returns the positions of the changes that belong in the spills."""

def holders_of_runs(
    numbers: NDArray[np.uint32], sets: list[bytes], live: bytes, /
) -> tuple[bytes, bytes, bytes]:
    """The holders, cuts and rows of a `Matches`, as 64-bit integers. Page i has `sets[numbers[i]]`."""

def merge_rows(
    target: NDArray[np.uint64],
    places: NDArray[np.int64],
    rows: NDArray[np.uint64],
    cuts: NDArray[np.int64],
    /,
) -> None:
    """For each bit j of row i, sets the bits from `cuts[j]` to `cuts[j + 1]` in `target[places[i]]`."""

def count_pages(rows: NDArray[np.uint64], cuts: NDArray[np.int64], /) -> bytes:
    """As 64-bit integers: each row's leading pages, and then each row's pages in all."""

def node_entries(
    field: int, names: list[bytes], slots: NDArray[np.int64], numbers: NDArray[np.int64], /
) -> bytes:
    """A repeated protobuf field, with an entry for each distinct row of `numbers`.

    An entry has the `names` of the slots with that row, as they are, and then the row from field 2 on.
    """
