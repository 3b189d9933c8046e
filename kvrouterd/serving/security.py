"""Who may call this process, and whom it trusts. `servers` and `open_channel` apply it to every service."""

import asyncio
import hmac
import secrets
import ssl
import time
import urllib.parse
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
from prometheus_client import Counter

from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.credentials import (
    VERSION_HEADER,
    Certificates,
    Credentials,
    certificates,
    tls_name,
    tokens,
)
from kvrouterd_client._protocol.generated import proof_pb2, proof_pb2_grpc
from kvrouterd_client._protocol.version import __version__
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION

TOKEN_REFUSAL = "the token is missing or wrong: check --token-file at both ends"
_OPEN_SERVICES = ("/grpc.health.v1.Health/", "/kvrouterd.v1.ProofService/")
_PROOF_TIMEOUT_S = 2.0
# Lets the caller finish its first write, or gRPC would hide the cause from it.
_REFUSAL_DELAY_S = 0.05
# A refused node tries again at least twice a second.
_REFUSED_NODE_S = 3.0
_MAX_REFUSED_NODES = 64

refused_calls = Counter(
    "kvrouterd_refused_calls", "Calls refused for their token or protocol version.", ["reason"], registry=None
)
_refused = {reason: refused_calls.labels(reason) for reason in ("token", "version")}
# By host: why its inventory was last refused, and when. The latest comes last.
_refused_nodes: dict[str, tuple[str, float]] = {}


@dataclass
class Policy:
    credentials: Credentials = field(default_factory=Credentials)
    mutual_tls: bool = True
    # Only a node has one.
    advertised: str = ""


# One for the process, so that no listener or channel can be made without it. The command line fills it in.
policy = Policy()


def version_refusal(theirs: object) -> str:
    return (
        f"protocol version {theirs} is not supported: this is kvrouterd {__version__}, "
        f"which speaks version {PROTOCOL_VERSION}. Upgrade the older of the two"
    )


def admits(authorization: str) -> bool:
    if not (accepted := tokens(policy.credentials)):
        return True
    scheme, _, token = authorization.partition(" ")
    offered = token.strip().encode(errors="replace")
    matches = [hmac.compare_digest(offered, each.encode()) for each in accepted]
    if scheme.lower() == "bearer" and any(matches):
        return True
    _refused["token"].inc()
    return False


class Gate(grpc.aio.ServerInterceptor):
    """Runs once for each call, before any of its messages is read."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata or ())
        if not details.method.startswith(_OPEN_SERVICES) and not admits(metadata.get("authorization", "")):
            return _refusal(details.method, "token", grpc.StatusCode.UNAUTHENTICATED, TOKEN_REFUSAL)
        # Tools such as grpcurl name no version.
        if (theirs := metadata.get(VERSION_HEADER)) not in (None, str(PROTOCOL_VERSION)):
            _refused["version"].inc()
            cause = version_refusal(str(theirs)[:20])
            return _refusal(details.method, "version", grpc.StatusCode.FAILED_PRECONDITION, cause)
        return await continuation(details)


def refused_nodes() -> dict[str, str]:
    """By host, why a node's inventory has just been refused. Such a node is in no other list."""
    since_s = time.monotonic() - _REFUSED_NODE_S
    return {host: reason for host, (reason, at_s) in _refused_nodes.items() if at_s > since_s}


def _refusal(method: str, reason: str, code: grpc.StatusCode, cause: str) -> Any:
    async def refuse(_: Any, context: Any) -> None:
        if method == "/kvrouterd.v1.RouterService/Inventory":
            # gRPC names a peer as in ipv4:10.0.0.6:41234.
            host = urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0]
            _refused_nodes.pop(host, None)
            _refused_nodes[host] = reason, time.monotonic()
            if len(_refused_nodes) > _MAX_REFUSED_NODES:
                del _refused_nodes[next(iter(_refused_nodes))]
        await asyncio.sleep(_REFUSAL_DELAY_S)
        await context.abort(code, cause)

    return grpc.stream_stream_rpc_method_handler(refuse)


class ProofService:
    async def Prove(self, request: proof_pb2.ProveRequest, _: Any) -> proof_pb2.ProveResponse:
        proofs = [
            _proof(token, policy.advertised, request.nonce[:64]) for token in tokens(policy.credentials)
        ]
        return proof_pb2.ProveResponse(address=policy.advertised, proofs=proofs)


async def demand_proof(channel: grpc.aio.Channel, address: Address) -> None:
    """Raises ValueError unless whoever listens at `address` has our token, or we have none."""
    if not (own := tokens(policy.credentials)):
        return
    request = proof_pb2.ProveRequest(nonce=secrets.token_bytes(16))
    answer = await proof_pb2_grpc.ProofServiceStub(channel).Prove(request, timeout=_PROOF_TIMEOUT_S)
    if answer.address != str(address):
        raise ValueError(f"it is not the node that advertises {address}, so it gets no token")
    expected = _proof(own[0], str(address), request.nonce)
    if not any(hmac.compare_digest(expected, proof) for proof in answer.proofs):
        raise ValueError("it does not have our token: check --token-file at both ends")


def _proof(token: str, address: str, nonce: bytes) -> bytes:
    return hmac.digest(token.encode(), address.encode() + b"\0" + nonce, "sha256")


def uses_tls() -> bool:
    return certificates(policy.credentials) is not None


def grpc_server_credentials(is_public: bool = False) -> grpc.ServerCredentials:
    served = _certificates()

    def configuration() -> Any:
        pairs: Any = [(served.key, served.chain)]
        return grpc.ssl_server_certificate_configuration(pairs, served.authority)

    def before_handshake() -> Any:
        nonlocal served
        earlier, served = served, _certificates()
        return None if served is earlier else configuration()

    return grpc.dynamic_ssl_server_credentials(
        configuration(), before_handshake, policy.mutual_tls and not is_public
    )


def tls_server_context() -> ssl.SSLContext:
    def latest() -> ssl.SSLContext:
        context = _certificates().server_context
        context.verify_mode = ssl.CERT_REQUIRED if policy.mutual_tls else ssl.CERT_NONE
        return context

    def before_handshake(connection: Any, *_: object) -> None:
        connection.context = latest()

    first = latest()
    first.sni_callback = before_handshake
    # A resumed session would outlive its CA.
    first.num_tickets = 0
    first.options |= ssl.OP_NO_TICKET
    return first


def tls_client() -> tuple[ssl.SSLContext, str] | None:
    """The context for a connection to a daemon, and the name that its certificate must have."""
    return (_certificates().client_context, tls_name(policy.credentials)) if uses_tls() else None


def _certificates() -> Certificates:
    found = certificates(policy.credentials)
    assert found, "only called with TLS on"
    return found
