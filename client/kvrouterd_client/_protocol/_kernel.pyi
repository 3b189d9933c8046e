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
