"""An engine's connection to its node."""

import logging
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from kvrouterd_client._api.allocation import Allocation, allocate
from kvrouterd_client._api.cache import CONTROL_TIMEOUT_S, DEFAULT_TIMEOUT_S, Cache
from kvrouterd_client._layout.group import Group
from kvrouterd_client._layout.layout import Layout
from kvrouterd_client._operations.control import result_of, start_call
from kvrouterd_client._operations.operation import Scope
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.arguments import integer, seconds, text
from kvrouterd_client._protocol.credentials import Credentials
from kvrouterd_client._protocol.endpoint import DEFAULT_ADDRESS, Endpoint
from kvrouterd_client._protocol.engines import HashRecipe, engine_report
from kvrouterd_client._protocol.generated import control_pb2
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from kvrouterd_client._protocol.results import ControlResult
from kvrouterd_client._protocol.wire import DOMAINS, MAX_SHARDS
from kvrouterd_client._session.connection import Connection

log = logging.getLogger("kvrouterd_client")

# `register` waits this long for the pool to be mapped, so that the first transfer runs at full speed.
_SETTLE_S = 1.0


class Client:
    """A connection to a node.

    It is thread-safe. It works whether or not the node is up, and reconnects by itself.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        credentials: Credentials | None = None,
    ) -> None:
        """`address` is the node's socket, or else its `--client-listen`, which may need `credentials`."""
        tracing.start("kvrouterd-client", "kvrouterd-client")
        self._connection = Connection(Endpoint(address, credentials))
        self._settled_once = False
        _warn_of_missing_kernel()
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
        names = _names(model, tenant, domain, kv_format)
        return Cache(self._scope(names, page_tokens, shard, _groups(layers, groups)), groups is not None)

    def allocate(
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
        device: Any = None,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> Allocation:
        """`register`, with tensors that the node provides: in its host pool, or in its pool on `device`.

        The tensors that are given are only templates for shape and dtype, and may be on torch's meta device.
        """
        register = partial(self._scope, _names(model, tenant, domain, kv_format), page_tokens, shard)
        return allocate(
            _groups(layers, groups), device, seconds("timeout", timeout), register, groups is not None
        )

    def clear(self, model: str, *, tenant: str = "", timeout: float = DEFAULT_TIMEOUT_S) -> ControlResult:
        """Drops a model's pages on every node. It blocks, and names the nodes that it could not reach."""
        names = _names(model, tenant, DOMAINS[0], "")
        return self._control("Clear", control_pb2.ClearRequest(model=names["model"], tenant=tenant), timeout)

    def drain(self, *, max_bytes: int | None = None, timeout: float = CONTROL_TIMEOUT_S) -> ControlResult:
        """Hands the node's hottest pages to its peers, before maintenance. It blocks."""
        if max_bytes is not None and not (isinstance(max_bytes, int) and 0 < max_bytes < 1 << 63):
            raise ValueError(f"max_bytes must be a positive integer or None, not {max_bytes!r}")
        return self._control("Drain", control_pb2.DrainRequest(max_bytes=max_bytes or 0), timeout)

    def report_load(self, requests: int) -> None:
        """Tells the routers how many requests the engine is busy with. It does not block."""
        self._connection.report_load(integer("requests", requests, minimum=0))

    def report_engine(
        self,
        *,
        model: str,
        recipe: HashRecipe,
        tenant: str = "",
        served_names: Sequence[str] = (),
        rank: int = 0,
        ranks: int = 1,
        role: str = "",
        adapters: Mapping[str, str] | None = None,
        events_endpoint: str = "",
        replay_endpoint: str = "",
    ) -> None:
        """Tells gateways how to find a prompt's pages. Call it again when `model` changes. It does not block.

        `served_names` are those that requests may give the model, `rank` of `ranks` is data-parallel, and
        `role` is "prefill" or "decode" for an engine that does only that. `adapters` has each LoRA adapter's
        version. The endpoints are those in the engine's configuration for KV events.
        """
        names = _names(model, tenant, DOMAINS[0], "")
        report = engine_report(
            recipe,
            served_names,
            rank,
            adapters or {},
            model=names["model"],
            tenant=tenant,
            role=role,
            events_endpoint=events_endpoint,
            replay_endpoint=replay_endpoint,
        )
        report.ranks = integer("ranks", ranks, minimum=1)
        self._connection.report_engine(report)

    @property
    def backpressure(self) -> bool:
        """Whether the node has just shed a store to serve loads. Skip or defer stores while it is true."""
        return time.monotonic() < self._connection.latest_session.backpressure_until_s

    def close(self) -> None:
        """Cancels what is in flight. On return, nothing touches the tensors. Later operations miss."""
        for thread in self._connection.close():
            if thread is not threading.current_thread():
                thread.join()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scope(self, names: dict[str, str], page_tokens: int, shard: Any, groups: Sequence[Group]) -> Scope:
        layout = Layout(groups, names, integer("page_tokens", page_tokens, minimum=1), *_check_shard(shard))
        session = self._connection.session()
        for spec in layout.specs:
            session.shelf(spec)
        if not self._settled_once:
            session.settled.wait(_SETTLE_S)
            self._settled_once = True
        for device in layout.devices:
            session.open_device(device)
        session.add_kernels(layout.kernel_names)
        return Scope(self, self._connection, layout)

    def _control(self, method: str, request: Any, timeout: float) -> ControlResult:
        session = self._connection.session()
        return result_of(session, start_call(session, method, request, seconds("timeout", timeout)))


@cache
def _warn_of_missing_kernel() -> None:
    """Once for a process. pip hides what the build said."""
    if not INSTRUCTION_SETS:
        log.warning(
            "the native kernel is missing, so copies use numpy, which is slower: "
            "install the client again with a C compiler and Python's headers"
        )


def _names(model: str, tenant: str, domain: str, kv_format: str) -> dict[str, str]:
    if not text("model", model):
        raise ValueError("model must not be empty")
    if domain not in DOMAINS:
        raise ValueError(f"domain must be one of {DOMAINS}, not {domain!r}")
    names = {"model": model, "tenant": text("tenant", tenant), "domain": domain}
    return {**names, "kv_format": kv_format} if text("kv_format", kv_format) else names


def _groups(layers: Sequence[Any] | None, groups: Sequence[Group] | None) -> Sequence[Group]:
    if (layers is None) == (groups is None):
        raise ValueError("give either layers or groups")
    return [Group(layers)] if layers is not None else groups or ()


def _check_shard(shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard must be (index, count), not {shard!r}")
    rank = integer("the shard's index", shard[0], 0)
    ranks = integer("the shard's count", shard[1], 1)
    if not rank < ranks <= MAX_SHARDS:
        raise ValueError(f"shard {shard!r} needs index < count <= {MAX_SHARDS}")
    return rank, ranks
