"""The connection to a shared index: one server, a cluster, or the primary that Sentinels name."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from redis.asyncio import Redis, RedisCluster

from kvrouterd.router.directory import DirectoryUnavailableError
from kvrouterd.router.redis_clients import CLIENT_ERRORS, TIMEOUT_S, Clients, describe
from kvrouterd.router.redis_sentinels import Sentinels
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.settings.index_url import IndexUrl

log = logging.getLogger(__name__)

_LOCATE_EVERY_S = 1.0
_WARN_EVERY_S = 10.0


class Call(NamedTuple):
    """A script, which touches only these keys. It must be safe to run twice."""

    script: str
    keys: Sequence[bytes]
    arguments: Sequence[Any]


class Server:
    """Connects when it is used. Its calls raise DirectoryUnavailableError."""

    def __init__(
        self, url: IndexUrl, password_file: Path | None = None, sentinel_password_file: Path | None = None
    ) -> None:
        self.url = url
        self._clients = Clients(url, password_file)
        self._sentinels = Sentinels(url, sentinel_password_file) if url.service else None
        self._client: Any = None
        # Where the client is connected. None for a cluster.
        self._address: Address | None = None
        self._has_failed = False
        # The latest search for the server, which all callers share, and why it failed.
        self._locating: asyncio.Task[None] | None = None
        self._failure = ""
        self._next_locate_s = 0.0
        self._next_warning_s = 0.0

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        async with self._connected() as client:
            pipeline = client.pipeline(transaction=False)
            for script, keys, arguments in calls:
                pipeline.execute_command("EVAL", script, len(keys), *keys, *arguments)
            return list(await pipeline.execute())

    async def command(self, *words: Any) -> Any:
        async with self._connected() as client:
            return await client.execute_command(*words)

    async def scan(self, pattern: bytes, batch_keys: int) -> AsyncIterator[list[bytes]]:
        async with self._connected() as client:
            names = []
            async for name in client.scan_iter(match=pattern, count=batch_keys):
                names.append(name)
                if len(names) == batch_keys:
                    yield names
                    names = []
                    # A client that was replaced is about to be closed.
                    if client is not self._client:
                        raise DirectoryUnavailableError("the index's server changed during a scan")
            yield names

    async def close(self) -> None:
        if self._locating:
            self._locating.cancel()
        if self._sentinels:
            await self._sentinels.close()
        if self._client:
            await self._client.aclose()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Any]:
        # A deposed primary may go on answering, so Sentinels are asked even when nothing fails.
        is_due = (self._sentinels or self._has_failed) and time.monotonic() >= self._next_locate_s
        if is_due or not self._client:
            if not self._locating or self._locating.done():
                self._locating = spawn(self._locate())
            if not self._client:
                await asyncio.wait([self._locating])
        if not (client := self._client):
            raise DirectoryUnavailableError(self._failure)
        try:
            yield client
        except CLIENT_ERRORS as error:
            self._has_failed |= client is self._client
            raise DirectoryUnavailableError(self._report(describe(error))) from None

    async def _locate(self) -> None:
        """If it fails, the present client stays."""
        try:
            if self._sentinels:
                self._use_server(await self._sentinels.primary())
            else:
                await self._use_named_servers()
            self._has_failed = False
        except (*CLIENT_ERRORS, DirectoryUnavailableError) as error:
            self._failure = self._report(describe(error))
        self._next_locate_s = time.monotonic() + _LOCATE_EVERY_S

    async def _use_named_servers(self) -> None:
        failures = []
        for address in self.url.addresses:
            try:
                async with self._clients.new(Redis, address) as probe:
                    is_cluster = (await probe.info("cluster")).get("cluster_enabled")
                if is_cluster:
                    await self._use_cluster(address)
                elif len(self.url.addresses) == 1:
                    self._use_server(address)
                else:
                    raise DirectoryUnavailableError(f"--index lists several, but {address} is in no cluster")
                return
            except CLIENT_ERRORS as error:
                failures.append(f"{address}: {describe(error)}")
        raise DirectoryUnavailableError("; ".join(failures))

    def _use_server(self, address: Address) -> None:
        if address != self._address:
            log.info("the index's server is %s", address)
            self._replace(self._clients.new(Redis, address), address)

    async def _use_cluster(self, address: Address) -> None:
        # A client follows failovers by itself. A new one is for a cluster whose addresses have all changed.
        try:
            client = self._clients.new(RedisCluster, address)
        except TypeError as error:
            raise DirectoryUnavailableError(
                f"--index has an option that a cluster refuses: {error}"
            ) from None
        try:
            await client.initialize()
        except BaseException:
            await client.aclose()
            raise
        self._replace(client, None)

    def _replace(self, client: Any, address: Address | None) -> None:
        if self._client:
            spawn(_close_after_calls(self._client))
        self._client = client
        self._address = address

    def _report(self, cause: str) -> str:
        message = f"the index's server: {cause}"
        if time.monotonic() >= self._next_warning_s:
            log.warning("%s", message)
            self._next_warning_s = time.monotonic() + _WARN_EVERY_S
        return message


async def _close_after_calls(client: Any) -> None:
    try:
        await asyncio.sleep(5 * TIMEOUT_S)
    finally:
        await client.aclose()
