"""The routers that a daemon knows: each address that it was given, and all that a name resolves to."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn

log = logging.getLogger(__name__)

_RESOLVE_EVERY_S = 5.0


async def resolve(name: Address) -> set[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    return {Address(str(entry[4][0]), name.port) for entry in found}


class Routers:
    """The routers' addresses, kept current as their names resolve."""

    def __init__(self, given: Sequence[Address]) -> None:
        self.given = given
        self._found = {each: {each} if each.is_numeric else set() for each in given}

    @property
    def addresses(self) -> set[Address]:
        return set().union(*self._found.values())

    @property
    def unresolved(self) -> list[Address]:
        return [name for name, found in self._found.items() if not found]

    def expected(self, is_up: Callable[[Address], bool]) -> set[Address]:
        """The addresses that should answer. A name's IPv4 and IPv6 addresses may be of one router."""
        wanted: set[Address] = set()
        for found in self._found.values():
            families = {":" in each.host for each in found if is_up(each)} or {True, False}
            wanted |= {each for each in found if (":" in each.host) in families}
        return wanted

    async def follow(self, job: Callable[[Address], Coroutine[Any, Any, None]]) -> None:
        """Keeps one `job` running for each router."""
        tasks: dict[Address, asyncio.Task[None]] = {}
        names = [each for each in self.given if not each.is_numeric]
        failing = set()
        while True:
            for name in names:
                try:
                    self._found[name] = await resolve(name)
                    failing.discard(name)
                except (OSError, UnicodeError) as error:
                    # What it resolved to before is still the best guess.
                    if name not in failing:
                        log.warning("cannot resolve router %s: %s", name, error)
                    failing.add(name)
            for gone in tasks.keys() - self.addresses:
                tasks.pop(gone).cancel()
            for new in self.addresses - tasks.keys():
                tasks[new] = spawn(job(new))
            if not names:
                return
            await asyncio.sleep(1.0 if failing else _RESOLVE_EVERY_S)
