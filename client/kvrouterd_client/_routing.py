"""A gateway's client of the routers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrouterd_client._arguments import seconds, text
from kvrouterd_client._credentials import Credentials, call_metadata, certificates, new_channel
from kvrouterd_client._proto import router_pb2, router_pb2_grpc
from kvrouterd_client._wire import GRPC_OPTIONS, check_hashes, join_hashes

_CHANNEL_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


@dataclass(frozen=True, kw_only=True)
class NodePrefix:
    engine_pages: int
    """Leading pages in the engine's own cache."""
    gpu_pages: int
    """Leading pages in the node's GPU pools."""
    host_pages: int
    """Leading pages in those or its host pool."""
    disk_pages: int
    """Leading pages in those or on its disk."""
    held_pages: int
    """Pages in any tier, leading or not."""


@dataclass(frozen=True, kw_only=True)
class Match:
    fleet_pages: int = 0
    """Leading pages that any node could load."""
    nodes: dict[str, NodePrefix] = field(default_factory=dict)
    """By address, every node that has any of the pages."""

    @classmethod
    def from_message(cls, answer: router_pb2.Prefixes) -> "Match":
        nodes = {}
        for each in answer.prefixes:
            prefix = NodePrefix(
                engine_pages=each.engine_pages,
                gpu_pages=each.gpu_pages,
                host_pages=each.host_pages,
                disk_pages=each.disk_pages,
                held_pages=each.held_pages,
            )
            nodes.update(dict.fromkeys(each.nodes, prefix))
        return cls(fleet_pages=answer.fleet_pages, nodes=nodes)


@dataclass(frozen=True, kw_only=True)
class Route:
    node: str | None = None
    """The address of the node that should serve the request. None if there is no candidate."""
    engine_url: str | None = None
    prefix_pages: int = 0
    """Leading pages that it need not compute."""
    cached_pages: int = 0
    """Those of them that it need not fetch either."""
    hint: dict[str, Any] | None = None
    """The best source for the rest, as a `kv.fetch` hint in Dynamo's format."""

    @classmethod
    def from_message(cls, answer: router_pb2.Decision) -> "Route":
        return cls(
            node=answer.node or None,
            engine_url=answer.engine_url or None,
            prefix_pages=answer.prefix_pages,
            cached_pages=answer.cached_pages,
            hint=json.loads(answer.hint_json or "null"),
        )


def prompt_message(
    model: str, hashes: Sequence[bytes], tenant: str, candidates: Sequence[str]
) -> router_pb2.Prompt:
    if not text("model", model):
        raise ValueError("model must not be empty")
    if not isinstance(candidates, list | tuple):
        raise ValueError("candidates must be a list of node addresses")
    return router_pb2.Prompt(
        model=model,
        tenant=text("tenant", tenant),
        hashes=join_hashes(check_hashes(hashes)),
        candidates=[text("a candidate", candidate) for candidate in candidates],
    )


class RouterClient:
    """Thread-safe and blocking. It asks the routers in turn, and raises ConnectionError if none answers."""

    def __init__(self, *addresses: str, timeout: float = 1.0, credentials: Credentials | None = None) -> None:
        for address in addresses or ("",):
            if not text("address", address).rpartition(":")[2].isdigit() or address.isdigit():
                raise ValueError(f"a router's address must be HOST:PORT, not {address!r}")
        self._timeout_s = seconds("timeout", timeout)
        if not isinstance(credentials, Credentials | None):
            raise ValueError(f"credentials must be Credentials, not {type(credentials).__name__}")
        self._addresses, self._credentials = addresses, credentials or Credentials()
        self._connect()
        self._preferred = 0

    def match(self, model: str, hashes: Sequence[bytes], *, tenant: str = "") -> Match:
        request = router_pb2.MatchRequest(queries=[prompt_message(model, hashes, tenant, ())])
        return Match.from_message(self._ask("Match", request))

    def route(
        self, model: str, hashes: Sequence[bytes], *, tenant: str = "", candidates: Sequence[str] = ()
    ) -> Route:
        request = router_pb2.RouteRequest(queries=[prompt_message(model, hashes, tenant, candidates)])
        return Route.from_message(self._ask("Route", request))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> "RouterClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        """Channels that this replaces close when their last call has ended."""
        self._certificates = certificates(self._credentials)
        self._channels = [
            new_channel(grpc, each, self._credentials, _CHANNEL_OPTIONS) for each in self._addresses
        ]
        self._stubs = [router_pb2_grpc.RouterServiceStub(channel) for channel in self._channels]

    def _ask(self, method: str, request: Any) -> Any:
        if certificates(self._credentials) is not self._certificates:
            self._connect()
        metadata = call_metadata(self._credentials)
        response, causes, first = None, [], self._preferred
        for number in (*range(first, len(self._stubs)), *range(first)):
            try:
                call = getattr(self._stubs[number], method)
                (response,) = call(
                    iter([request]), timeout=self._timeout_s / len(self._stubs), metadata=metadata
                )
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise ValueError(error.details()) from None
                causes.append(error.details() or error.code().name)
                continue
            if not response.warming_up:
                self._preferred = number
                break
        if response is None:
            raise ConnectionError(f"no router answered: {'; '.join(causes)}")
        return response.answers[0]
