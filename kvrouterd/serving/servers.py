"""gRPC and HTTP listeners, each with health checks."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc
from aiohttp import web
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from kvrouterd.errors import StartupError
from kvrouterd.serving import security
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.streams import STREAM_ERRORS, describe
from kvrouterd.transport.tcp.connections import Listener
from kvrouterd_client._protocol.generated.proof_pb2_grpc import add_ProofServiceServicer_to_server
from kvrouterd_client._protocol.wire import MAX_MESSAGE_BYTES, unix_target

log = logging.getLogger(__name__)

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second daemon silently shares a port that is in use.
    ("grpc.so_reuseport", 0),
    # Otherwise it hangs up on a channel with keepalive.
    ("grpc.http2.max_ping_strikes", 0),
]
# So that the streams of a machine that vanished come to an end.
_NETWORK_OPTIONS = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


@asynccontextmanager
async def grpc_server(
    where: Address | Path,
    servicers: Mapping[Callable[[Any, grpc.aio.Server], None], object],
    ready: asyncio.Event | None = None,
    is_public: bool = False,
    drain_s: float | None = None,
) -> AsyncIterator[None]:
    """Each key is a generated `add_..._to_server`. A socket is guarded by its mode alone.

    A public listener speaks another's protocol, whose callers have neither our token nor a certificate.
    """
    on_network = isinstance(where, Address)
    server = grpc.aio.server(
        options=_SERVER_OPTIONS + on_network * _NETWORK_OPTIONS,
        interceptors=[security.Gate()] if on_network and not is_public else [],
    )
    if on_network and not is_public:
        servicers = {**servicers, add_ProofServiceServicer_to_server: security.ProofService()}
    services = []
    for add, servicer in servicers.items():
        add(servicer, server)
        own_name = "kvrouterd.v1." + add.__name__.removeprefix("add_").removesuffix("Servicer_to_server")
        services.append(getattr(servicer, "service_name", own_name))
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    async def report_health(status: Any, after: asyncio.Event | None = None) -> None:
        if after:
            await after.wait()
        for name in ("", *services):
            await checks.set(name, status)

    await report_health(health_pb2.HealthCheckResponse.NOT_SERVING)
    spawn(report_health(health_pb2.HealthCheckResponse.SERVING, after=ready))
    if not is_public:
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        _check_can_listen(where)
        if isinstance(where, Path):
            server.add_insecure_port(unix_target(where))
        elif security.uses_tls():
            server.add_secure_port(str(where), security.grpc_server_credentials(is_public))
        else:
            server.add_insecure_port(str(where))
    except (OSError, RuntimeError) as error:
        raise _cannot_listen(where, error) from None
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(grace=drain_s)


@asynccontextmanager
async def http_server(
    where: Address,
    registry: CollectorRegistry,
    ready: asyncio.Event | None = None,
    routes: Iterable[web.RouteDef] = (),
    tls: bool = False,
    fault: Callable[[], str] = str,
) -> AsyncIterator[None]:
    """Start it last and stop it first: while it answers, the daemon is up and its event loop is alive.

    Metrics and health need no credentials, and `routes` do. `fault` names what only a restart can mend.
    """

    async def ok(_: web.Request) -> web.Response:
        cause = fault()
        return web.Response(text=f"{cause or 'ok'}\n", status=503 if cause else 200)

    async def readiness(request: web.Request) -> web.Response:
        return (
            web.Response(text="warming up\n", status=503)
            if ready and not ready.is_set()
            else await ok(request)
        )

    app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
    app.add_routes(web.route(each.method, each.path, _guarded(each.handler, tls)) for each in routes)
    app.add_routes(
        [
            web.get("/metrics", make_aiohttp_handler(registry)),
            web.get("/healthz", ok),
            web.get("/readyz", readiness),
        ]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner, where.host, where.port, ssl_context=security.tls_server_context() if tls else None
            ).start()
        except OSError as error:
            raise _cannot_listen(where, error) from None
        yield
    finally:
        await runner.cleanup()


def tcp_listener(host: str, port: int) -> Listener:
    """For --tcp-port. It has TLS if gRPC has."""
    try:
        return Listener(host, port, security.tls_server_context if security.uses_tls() else None)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {Address(host, port)}, the --tcp-port: {error.strerror}"
        ) from None


def _guarded(handler: Any, over_tls: bool) -> Any:
    needs_tls = security.uses_tls() and not over_tls

    async def handle(request: web.Request) -> Any:
        if needs_tls:
            return web.json_response(
                {"error": "with TLS on, this call is served at --https only"}, status=403
            )
        if not security.admits(request.headers.get("Authorization", "")):
            return web.json_response(
                {"error": security.TOKEN_REFUSAL}, status=401, headers={"WWW-Authenticate": "Bearer"}
            )
        return await handler(request)

    return handle


async def serve_stream(context: Any, handler: Awaitable[None]) -> None:
    """Runs one stream's handler. A bad request ends that stream alone, with its cause."""
    try:
        await handler
    except (ValueError, DecodeError) as error:
        log.warning("refused a request from %s: %s", context.peer(), error)
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except STREAM_ERRORS as error:
        context.set_code(grpc.StatusCode.ABORTED)
        context.set_details(describe(error))


def _check_can_listen(where: Address | Path) -> None:
    """Raises the system's own reason, which gRPC would not give."""
    if isinstance(where, Address):
        family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
        socket.create_server((where.host, where.port), family=family).close()
        return
    where.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        # gRPC would unlink a live daemon's socket without a word.
        if where.is_socket() and probe.connect_ex(str(where)) == 0:
            raise OSError("another daemon is listening there")
    if where.is_socket():
        where.unlink()
    elif where.exists():
        raise OSError("it exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(str(where))
    where.unlink()


def _cannot_listen(where: Address | Path, error: Exception) -> StartupError:
    return StartupError(f"cannot listen on {where}: {getattr(error, 'strerror', None) or error}")
