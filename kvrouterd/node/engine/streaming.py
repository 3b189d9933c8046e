"""Page bytes for a client that cannot map the pools. The node checks them, so that it need not."""

import numpy as np

from kvrouterd.node.load.driver import Load
from kvrouterd.pools.pools import Pools
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.rows import intact
from kvrouterd_client._protocol.wire import leading_true, unpack_digests, unpack_integers

# Under gRPC's usual limit of 4 MiB for a message, unless one page is larger.
PIECE_BYTES = 2 << 20
MAX_PAGE_BYTES = 32 << 20


def fill(pools: Pools, load: Load, chunk: engine_pb2.Chunk, verify: bool) -> int | None:
    """Copies the chunk's leading intact pages into it. Returns the position of a corrupt one."""
    offsets = unpack_integers(chunk.offsets).tolist()
    starts = load.shelf.spec.band_starts[chunk.first_band :]
    row_bytes = starts[chunk.bands] - starts[0]
    pages = len(offsets)
    data = b"".join(pools.view(offset, row_bytes) for offset in offsets)
    if verify:
        rows = np.frombuffer(data, np.uint8).reshape(pages, row_bytes)
        hashes = load.hashes[chunk.first_page : chunk.first_page + pages]
        bands = range(chunk.first_band, chunk.first_band + chunk.bands)
        checksums = unpack_digests(chunk.checksums).tolist()
        for band, digests in enumerate(load.shelf.spec.unmask(hashes, bands, checksums)):
            part = rows[:pages, starts[band] - starts[0] : starts[band + 1] - starts[0]]
            pages = leading_true(intact(part, np.array(digests[:pages], np.uint64)))
    chunk.data = data[: pages * row_bytes]
    chunk.offsets = chunk.offsets[: 8 * pages]
    chunk.checksums = chunk.checksums[: 8 * pages * chunk.bands]
    return chunk.first_page + pages if pages < len(offsets) else None
