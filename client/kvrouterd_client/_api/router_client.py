"""A gateway's client of the routers."""

from collections.abc import Sequence
from typing import Any

import grpc

from kvrouterd_client._protocol.arguments import seconds, text
from kvrouterd_client._protocol.credentials import Credentials, call_metadata, certificates, new_channel
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.routing import Match, Route, prompt_message
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, KEEPALIVE_OPTIONS

_CHANNEL_OPTIONS = [
    *GRPC_OPTIONS,
    *KEEPALIVE_OPTIONS,
    # After a failure gRPC resolves the name again, by default at most every 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # The limit on one attempt to connect, which is 20 s by default.
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class RouterClient:
    """A blocking, thread-safe client of the routers.

    It asks the routers in turn, and raises ConnectionError if none answers.
    """

    def __init__(self, *addresses: str, timeout: float = 1.0, credentials: Credentials | None = None) -> None:
        for address in addresses or ("",):
            if not text("address", address).rpartition(":")[2].isdigit() or address.isdigit():
                raise ValueError(f"a router's address must be HOST:PORT, not {address!r}")
        self._timeout_s = seconds("timeout", timeout)
        if not isinstance(credentials, Credentials | None):
            raise ValueError(f"credentials must be Credentials, not {type(credentials).__name__}")
        self._addresses = addresses
        self._credentials = credentials or Credentials()
        self._connect()
        self._preferred = 0

    def match(self, model: str, hashes: Sequence[bytes], *, tenant: str = "", page_tokens: int = 0) -> Match:
        request = router_pb2.MatchRequest(queries=[prompt_message(model, hashes, tenant, (), page_tokens)])
        return Match.from_message(self._ask("Match", request))

    def route(
        self,
        model: str,
        hashes: Sequence[bytes],
        *,
        tenant: str = "",
        candidates: Sequence[str] = (),
        page_tokens: int = 0,
    ) -> Route:
        request = router_pb2.RouteRequest(
            queries=[prompt_message(model, hashes, tenant, candidates, page_tokens)]
        )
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
        response = None
        causes = []
        first = self._preferred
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
