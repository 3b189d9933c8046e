"""Calls a gateway's --http, or with TLS its --https, with the fleet's credentials."""

from typing import Any

from kvrouterd.serving import security
from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.credentials import call_metadata


class GatewayError(Exception):
    """The gateway did not answer, or refused. The message names the cause."""


async def call_gateway(address: Address, path: str, body: bytes | None, timeout_s: float) -> dict[str, Any]:
    """A GET if there is no body. Raises GatewayError."""
    # Most commands make no such call, and this import is slow.
    import aiohttp

    from kvrouterd.gateway.upstream import HTTP_ERRORS, describe_http

    tls = security.tls_client()
    options: dict[str, Any] = {"ssl": tls[0], "server_hostname": tls[1]} if tls else {}
    advice = f"Is that the gateway's {'--https, with the same --tls-*' if tls else '--http'}?"
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_s)) as session:
            reply = await session.request(
                "GET" if body is None else "POST",
                f"{'https' if tls else 'http'}://{address}{path}",
                data=body,
                headers=call_metadata(security.policy.credentials),
                allow_redirects=False,
                **options,
            )
            answer = await reply.json() if reply.content_type == "application/json" else None
    except (*HTTP_ERRORS, ValueError) as error:
        raise GatewayError(f"{describe_http(error)}. {advice}") from None
    if isinstance(answer, dict) and reply.status == 200 and "engines" in answer:
        return answer
    if isinstance(answer, dict) and isinstance(answer.get("error"), str):
        raise GatewayError(answer["error"])
    raise GatewayError(f"it answered {reply.status} to {path}. {advice}")
