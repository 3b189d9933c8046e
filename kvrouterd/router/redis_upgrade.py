"""Removes the index that routers of format 1 leave behind in a server, once no node reports to it."""

import asyncio
import contextlib
import logging

from kvrouterd.router.directory import DirectoryUnavailableError
from kvrouterd.router.redis_server import Call, Server

log = logging.getLogger(__name__)

_NODES = b"kvrouterd:1:{nodes}"
_LAST_HOLDER = _NODES + b":last"
_BATCH_KEYS = 1024

# A record has its expiry, in microseconds of the server's clock, after a 16-byte token.
_HAS_LIVE_RECORD = """
local clock = redis.call('TIME')
for _, record in ipairs(redis.call('HVALS', KEYS[1])) do
  if struct.unpack('<I8', record, 17) > clock[1] * 1000000 + clock[2] then return 1 end
end
return 0
"""


async def remove_format_1(server: Server, interval_s: float) -> None:
    """Returns when the server has no such index."""
    while True:
        with contextlib.suppress(DirectoryUnavailableError):
            if not await server.command("EXISTS", _NODES, _LAST_HOLDER):
                return
            if not any(await server.run([Call(_HAS_LIVE_RECORD, [_NODES], [])])):
                await _remove(server)
                log.info("removed the index of older routers, which no node reports to")
                return
        await asyncio.sleep(interval_s)


async def _remove(server: Server) -> None:
    # The records go last. A node that has joined meanwhile then sends its snapshot again.
    async for names in server.scan(b"kvrouterd:1:{[0-9]*", _BATCH_KEYS):
        await server.run([Call("redis.call('UNLINK', KEYS[1])", [name], []) for name in names])
    await server.command("UNLINK", _NODES, _LAST_HOLDER)
