"""Each engine's IP address and port, which is how a proxy names it."""

import asyncio
import socket
import time
from collections.abc import Iterable
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from kvrouterd.gateway.engine import Server
from kvrouterd.serving.address import Address

_KEEP_S = 5.0
_RESOLVE_TIMEOUT_S = 2.0


class Endpoints:
    """A name is resolved again every few seconds, and keeps its last address while that fails."""

    def __init__(self) -> None:
        self._by_server: WeakKeyDictionary[Server, str] = WeakKeyDictionary()
        self._due_s: WeakKeyDictionary[Server, float] = WeakKeyDictionary()

    async def of(self, servers: Iterable[Server]) -> dict[Server, str]:
        """Leaves out those whose names have never resolved."""
        now_s = time.monotonic()
        wanted = set(servers)
        due = [each for each in wanted if each not in self._by_server or now_s > self._due_s[each]]
        self._due_s.update(dict.fromkeys(due, now_s + _KEEP_S))
        await asyncio.gather(*map(self._resolve, due))
        return {each: self._by_server[each] for each in wanted if each in self._by_server}

    async def _resolve(self, server: Server) -> None:
        url = urlsplit(server.url)
        address = Address(url.hostname or "", url.port or (443 if url.scheme == "https" else 80))
        if address.is_numeric:
            self._due_s[server] = float("inf")
        else:
            try:
                async with asyncio.timeout(_RESOLVE_TIMEOUT_S):
                    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                return
            # IPv4 first, since engines listen on that unless they are told otherwise.
            address = address._replace(host=str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]))
        self._by_server[server] = str(address)
