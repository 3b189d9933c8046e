"""Page bytes for a client that cannot map the pools. The node checks them, so that it need not."""

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.node.load import Load
from kvrouterd_client._copy.rows import intact
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._wire import leading_true, unpack_integers

# Under gRPC's usual limit of 4 MiB for a message, unless one page is larger.
PIECE_BYTES = 2 << 20
MAX_PAGE_BYTES = 32 << 20


def fill(node: NodeContext, load: Load, chunk: engine_pb2.Chunk, verify: bool) -> int | None:
    """Copies the chunk's leading intact pages into it. Returns the position of a corrupt one."""
    offsets, starts = unpack_integers(chunk.offsets).tolist(), load.band_starts[chunk.first_band :]
    row_bytes, pages = starts[chunk.bands] - starts[0], len(offsets)
    data = b"".join(node.pools.view(offset, row_bytes) for offset in offsets)
    if verify:
        rows = np.frombuffer(data, np.uint8).reshape(pages, row_bytes)
        for band, digests in enumerate(load.digests_of(chunk)):
            part = rows[:pages, starts[band] - starts[0] : starts[band + 1] - starts[0]]
            pages = leading_true(intact(part, np.array(digests[:pages], np.uint64)))
    chunk.data = data[: pages * row_bytes]
    chunk.offsets, chunk.checksums = chunk.offsets[: 8 * pages], chunk.checksums[: 8 * pages * chunk.bands]
    return chunk.first_page + pages if pages < len(offsets) else None
