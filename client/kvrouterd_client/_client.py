"""An engine's connection to its node."""

import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvrouterd_client._arguments import integer, text
from kvrouterd_client._cache import Cache
from kvrouterd_client._connection import Connection
from kvrouterd_client._identity import Shard, ShelfSpec, digest
from kvrouterd_client._layout import Layout
from kvrouterd_client._wire import MAX_SHARDS

DEFAULT_STATE_DIR = "/dev/shm/kvrouterd"
SOCKET_NAME = "node.sock"

_MAX_SOCKET_PATH_BYTES = 107
# `register` waits this long for the pool to be mapped, so that the first transfer runs at full speed.
_SETTLE_S = 1.0


class Client:
    """Thread-safe. It works whether or not the node is up, and reconnects by itself."""

    def __init__(self, address: str = f"unix:{DEFAULT_STATE_DIR}/{SOCKET_NAME}") -> None:
        self._connection = Connection(_socket_path(address))
        self._settled_once = False
        weakref.finalize(self, self._connection.close)

    def register(
        self,
        *,
        model: str,
        page_tokens: int,
        layers: Sequence[Any],
        tenant: str = "",
        shard: tuple[int, int] = (0, 1),
    ) -> Cache:
        """Names the tensors that hold an engine's KV.

        `model` must change whenever the weights do, as in "org/name@revision". Each entry of `layers` is a
        tensor or a tuple of tensors, torch or numpy, with any strides, whose first axis is the slot.
        `shard` is this rank's (index, count). Pages are shared only where all of this is equal.
        """
        if not text("model", model):
            raise ValueError("model must not be empty")
        layout, (rank, ranks) = Layout(layers), _check_shard(shard)
        identity = {
            "model": model,
            "tenant": text("tenant", tenant),
            "page_tokens": str(integer("page_tokens", page_tokens, minimum=1)),
            "shards": str(ranks),
            # Pipeline stages differ in depth, so a shard's own layout goes with the shard.
            "layout": layout.describe() if ranks == 1 else "per shard",
        }
        layout_tag = 0 if ranks == 1 else int.from_bytes(digest(layout.describe())[:8], "little")
        spec = ShelfSpec(identity, Shard(0, rank, ranks, layout_tag), layout.band_bytes)
        session = self._connection.session()
        session.shelf(spec)
        if not self._settled_once:
            session.settled.wait(_SETTLE_S)
            self._settled_once = True
        return Cache(self, self._connection, spec, layout)

    def close(self) -> None:
        """Cancels what is in flight. On return, nothing touches the tensors. Later operations miss."""
        thread = self._connection.close().thread
        if thread is not threading.current_thread():
            thread.join()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _socket_path(address: str) -> Path:
    scheme, _, path = text("address", address).partition(":")
    if scheme != "unix" or not path.strip("/") or "\0" in path:
        raise ValueError(f"address {address!r} must name the node's socket, as in unix:/path/{SOCKET_NAME}")
    absolute = Path(path.removeprefix("//")).absolute()
    if len(os.fsencode(absolute)) > _MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"socket path {absolute} is longer than the limit of {_MAX_SOCKET_PATH_BYTES} bytes")
    return absolute


def _check_shard(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard must be (index, count), not {shard!r}")
    rank, ranks = integer("the shard's index", shard[0], 0), integer("the shard's count", shard[1], 1)
    if not rank < ranks <= MAX_SHARDS:
        raise ValueError(f"shard {shard!r} needs index < count <= {MAX_SHARDS}")
    return rank, ranks
