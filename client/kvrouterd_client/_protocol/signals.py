"""The framing of the socket beside the pool. `Welcome.signal_path` in engine.proto describes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvrouterd_client._protocol.generated import engine_pb2

KEY_BYTES = 16
LENGTH_BYTES = 4
# Linux queues up to this much on a Unix socket as one buffer, which goes whole or not at all.
MAX_SIGNAL_BYTES = 32 << 10


def frame(message: engine_pb2.SessionRequest | engine_pb2.SessionResponse) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name that fits a socket address, however deep the folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
