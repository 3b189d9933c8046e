"""An engine's connection to its node."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvrouterd_client._arguments import integer, text
from kvrouterd_client._cache import Cache
from kvrouterd_client._connection import Connection
from kvrouterd_client._group import Group
from kvrouterd_client._layout import Layout
from kvrouterd_client._operation import Scope
from kvrouterd_client._wire import DOMAINS, MAX_SHARDS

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
        layers: Sequence[Any] | None = None,
        groups: Sequence[Group] | None = None,
        tenant: str = "",
        shard: tuple[int, int] = (0, 1),
        domain: str = "target",
        kv_format: str = "",
    ) -> Cache:
        """Names the tensors that hold an engine's KV.

        `model` must change whenever the weights do, as in "org/name@revision". Each entry of `layers` is a
        tensor, or a tuple or dict of tensors, torch or numpy, with any strides, whose first axis is the slot.
        `groups` takes the place of `layers` where they differ in kind, or declare how ranks divide them.
        `shard` is this rank's (index, count). `domain` is "draft" for a speculative decoder's cache.
        `kv_format` names whatever else decides the bytes and does not show in the tensors' shapes.
        """
        if not text("model", model):
            raise ValueError("model must not be empty")
        if domain not in DOMAINS:
            raise ValueError(f"domain must be one of {DOMAINS}, not {domain!r}")
        if (layers is None) == (groups is None):
            raise ValueError("give either layers or groups")
        names = {"model": model, "tenant": text("tenant", tenant), "domain": domain}
        if text("kv_format", kv_format):
            names["kv_format"] = kv_format
        layout = Layout(
            [Group(layers)] if layers is not None else groups or (),
            names,
            integer("page_tokens", page_tokens, minimum=1),
            *_check_shard(shard),
        )
        session = self._connection.session()
        for spec in layout.specs:
            session.shelf(spec)
        if not self._settled_once:
            session.settled.wait(_SETTLE_S)
            self._settled_once = True
        return Cache(Scope(self, self._connection, layout), slots_by_group=groups is not None)

    def report_load(self, requests: int) -> None:
        """Tells the routers how many requests the engine is busy with. It does not block."""
        self._connection.session().send_if_room(busy_requests=integer("requests", requests, minimum=0))

    @property
    def backpressure(self) -> bool:
        """Whether the node has just shed a store to serve loads. Skip or defer stores while it is true."""
        return time.monotonic() < self._connection.latest_session.backpressure_until_s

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
