"""The CPU kernel, which copies and hashes in one pass. Its source is in client/kernel."""

from collections.abc import Sequence

import numpy as np

from kvrouterd_client._copy.job import BandParts, Job, Pages
from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.wire import Digests


class NativeKernel:
    """Copies between host tensors and the host pool. A job gives up the GIL once at most."""

    def __init__(self, bands: Sequence[BandParts], instruction_set: str) -> None:
        self.name = instruction_set
        self._layout = kernel.extension.layout(tuple(bands))

    def run(self, job: Job, pages: Pages) -> Digests:
        digests = np.empty((len(pages.offsets), len(job.bands)), np.uint64)
        done_pages = kernel.extension.copy(
            self.name,
            self._layout,
            job.action,
            job.bands.start,
            len(job.bands),
            pages.memory,
            pages.offsets,
            pages.slots,
            digests.ravel(),
            job.stop,
            job.threads,
        )
        return digests[:done_pages]
