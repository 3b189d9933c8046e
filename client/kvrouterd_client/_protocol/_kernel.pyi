"""The native extension, from client/kernel. An argument that is out of bounds raises ValueError."""

from typing import Any

from numpy.typing import NDArray

from kvrouterd_client._protocol.wire import Bytes, Digests, Integers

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
    pool: Bytes,
    offsets: Integers,
    slots: Integers,
    digests: Digests,
    stop: Bytes,
    threads: int,
    /,
) -> int:
    """Hashes bands of pages into `digests`, without the GIL. Returns how many leading pages it did.

    `action` 1 also copies them to their slots, and 2 from them. It ends early once `stop[0]` is set.
    """
