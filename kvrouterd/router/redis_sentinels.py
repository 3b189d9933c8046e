"""Asks Sentinels which server is the primary."""

import asyncio
from dataclasses import replace
from pathlib import Path

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError

from kvrouterd.router.directory import DirectoryUnavailableError
from kvrouterd.router.redis_clients import CLIENT_ERRORS, Clients, describe
from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.index_url import IndexUrl


class Sentinels:
    def __init__(self, url: IndexUrl, password_file: Path | None) -> None:
        self._service = url.service
        # The URL's login and database are the primary's.
        own = replace(url, username="", password="", database=0, options=url.options | {"protocol": "2"})
        clients = Clients(own, password_file)
        self._clients = {address: clients.new(Redis, address) for address in url.addresses}

    async def primary(self) -> Address:
        """Asks all of them, since one that was cut off during a failover still names the old primary."""
        answers = await asyncio.gather(*map(self._ask, self._clients))
        if views := [answer for answer in answers if not isinstance(answer, str)]:
            return max(views)[1]
        raise DirectoryUnavailableError(f"no Sentinel names {self._service!r}: {answers[0]}")

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def _ask(self, sentinel: Address) -> tuple[int, Address] | str:
        """The number of the last failover that it knows and the primary since then, or why it cannot say."""
        ask = self._clients[sentinel].execute_command
        try:
            fields = await ask("SENTINEL", "MASTER", self._service)
            # While a failover ends, only this call gives the new address.
            address = await ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        except AuthenticationError:
            return f"{sentinel}: --sentinel-password-file is missing or wrong"
        except CLIENT_ERRORS as error:
            return f"{sentinel}: {describe(error)}"
        if not address:
            return f"{sentinel}: it has stopped monitoring that name"
        return int(fields[fields.index(b"config-epoch") + 1]), Address(address[0].decode(), int(address[1]))
