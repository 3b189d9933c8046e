"""The native extension, if it was built. Its source is in client/kernel."""

import numpy as np
from numpy.typing import NDArray

__all__ = ["INSTRUCTION_SETS", "copy_rows", "extension"]

try:
    from kvrouterd_client._protocol import _kernel as extension

    INSTRUCTION_SETS = extension.instruction_sets()
except ImportError:  # It was installed without a compiler.
    INSTRUCTION_SETS = ()

# XXH3 hashes shorter inputs by other means, which are left to the xxhash library.
MIN_KERNEL_BAND_BYTES = 241
# The extension's actions.
HASH, SCATTER, GATHER = range(3)


def copy_rows(pool: NDArray[np.uint8], offsets: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
    """Copies pages of a pool into `rows`, in one call."""
    digests = np.empty(len(offsets), np.uint64)
    layout = extension.layout(((rows,),))
    slots = np.arange(len(offsets))
    extension.copy(
        INSTRUCTION_SETS[0], layout, SCATTER, 0, 1, pool, offsets, slots, digests, np.zeros(1, np.uint8), 1
    )
