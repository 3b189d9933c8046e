"""The index in Valkey or Redis, so that routers keep nothing of their own.

One hash has a record for each node, and `redis_pages` keeps the pages. A holder counts only while a record
names it, and a sweep removes the rest. Everything here can be rebuilt from the nodes.
"""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from kvrouterd.router.directory import DirectoryUnavailableError, note_report
from kvrouterd.router.matches import Matches
from kvrouterd.router.redis_pages import PREFIX, PageWriter, match_pages, sweep_pages
from kvrouterd.router.redis_server import Call, Server
from kvrouterd.router.redis_upgrade import remove_format_1
from kvrouterd.router.roster import Member, Roster, StaleInventoryError
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.identity import Shard, digest
from kvrouterd_client._protocol.wire import Digests, unpack_digests

_NODES = PREFIX + b"{nodes}"
_LAST_HOLDER = _NODES + b":last"
_ROSTER_AGE_S = 0.02
_SWEEP_DELAY_S = 1.0

# A record is its stream's 16-byte token, its expiry in microseconds of the server's clock, then JSON.
# ARGV: the action, the address, the token, microseconds to live, JSON. Returns the time, or 0 if replaced.
_RECORD = """
local clock = redis.call('TIME')
local now, old = clock[1] * 1000000 + clock[2], redis.call('HGET', KEYS[1], ARGV[2])
if ARGV[1] ~= 'join' and (not old or old:sub(1, 16) ~= ARGV[3]) then return 0 end
if ARGV[1] == 'leave' then redis.call('HDEL', KEYS[1], ARGV[2])
else redis.call('HSET', KEYS[1], ARGV[2], ARGV[3] .. struct.pack('<I8', now + ARGV[4]) .. ARGV[5]) end
return now
"""
# Returns the time, how many records have just expired, and the JSON of the others.
_RECORDS = """
local clock, entries = redis.call('TIME'), redis.call('HGETALL', KEYS[1])
local answer = {clock[1] * 1000000 + clock[2], 0}
for i = 1, #entries, 2 do
  if struct.unpack('<I8', entries[i + 1], 17) > answer[1] then answer[#answer + 1] = entries[i + 1]:sub(25)
  else answer[2] = answer[2] + redis.call('HDEL', KEYS[1], entries[i]) end
end
return answer
"""
# A holder's id is the server's time in microseconds, made unique, so even a flush never repeats one.
_NEW_HOLDER = """
local clock = redis.call('TIME')
local id = math.max(clock[1] * 1000000 + clock[2], (redis.call('GET', KEYS[1]) or 0) + 1)
redis.call('SET', KEYS[1], string.format('%.0f', id))
return id
"""


class RedisDirectory:
    def __init__(self, server: Server, node_expiry_s: float) -> None:
        # Nodes see this, so it has no credential. Another format is another index, which nodes feed too.
        url = server.url
        self.index_id = digest([PREFIX.decode(), sorted(set(url.addresses)), url.service, url.database])
        self._server = server
        self._expiry_us = int(1e6 * node_expiry_s)
        # The streams that this router serves.
        self._own = Roster()
        self._streams: dict[Member, PageWriter] = {}
        # A node's record from before it changed routers. That still answers until the new snapshot is in.
        self._inherited: dict[Member, dict[str, Any]] = {}
        self._roster, self._roster_good_until_s = Roster(), 0.0
        self._reading = asyncio.Lock()
        self.sweep_due = asyncio.Event()

    async def join(self, member: Member) -> None:
        if earlier := self._own.members.get(member.address):
            self._own.remove(earlier)
        self._own.members[member.address] = member
        self._streams[member] = PageWriter(self._server, secrets.token_bytes(16))
        if stored := await self._server.command("HGET", _NODES, member.address):
            record = json.loads(stored[24:])
            if router_pb2.Node.FromString(bytes.fromhex(record["node"])) == member.node:
                self._inherited[member] = record
            self.sweep_due.set()
        await self._write_record("join", member)

    async def apply(self, member: Member, report: router_pb2.InventoryRequest) -> None:
        note_report(self._own, member, report)
        for change in report.changes:
            if (kind := member.kind_of(change)) not in member.holders:
                (holder,) = await self._server.run([Call(_NEW_HOLDER, [_LAST_HOLDER], [])])
                if member in self._own:
                    self._own.add_holder(member, kind, holder)
        await self._write_record("renew", member)
        writer = self._streams[member]
        for change in report.changes:
            keys = unpack_digests(change.added or change.removed)
            await writer.change(member.holders[member.kind_of(change)], keys, change.HasField("added"))
        # Also with no changes: this is how a heartbeat notices that the server has lost writes.
        await writer.flush()
        if not report.more_snapshot and member in self._inherited:
            del self._inherited[member]
            await self._write_record("renew", member)
            self.sweep_due.set()

    async def leave(self, member: Member) -> None:
        if member in self._own:
            self._own.remove(member)
        with contextlib.suppress(StaleInventoryError, DirectoryUnavailableError):
            await self._write_record("leave", member)
        self._streams.pop(member, None)
        self._inherited.pop(member, None)
        self.sweep_due.set()

    async def roster(self) -> Roster:
        async with self._reading:
            if (started_s := time.monotonic()) >= self._roster_good_until_s:
                _, self._roster = await self._read_roster()
                # A large fleet's roster takes longer to read, and is kept longer.
                self._roster_good_until_s = started_s + max(
                    _ROSTER_AGE_S, 10 * (time.monotonic() - started_s)
                )
        return self._roster

    async def match(self, keys: Digests, lengths: Iterable[int]) -> list[Matches]:
        return await match_pages(self._server, keys, lengths)

    async def sweep_when_due(self) -> None:
        while True:
            await self.sweep_due.wait()
            self.sweep_due.clear()
            await asyncio.sleep(_SWEEP_DELAY_S)
            try:
                await self._sweep()
            except DirectoryUnavailableError:
                self.sweep_due.set()

    async def _sweep(self) -> None:
        now_us, roster = await self._read_roster()
        # A holder that is younger may not be in its node's record yet.
        await sweep_pages(self._server, list(roster.holders), now_us - int(1e6 * _SWEEP_DELAY_S))

    async def _write_record(self, action: str, member: Member) -> None:
        record: dict[str, Any] = {
            "node": member.node.SerializeToString().hex(),
            "load": member.load,
            "engines_are_down": member.engines_are_down,
            "holders": [[holder, shard, tier] for (shard, tier), holder in member.holders.items()],
            "namespaces": list(member.namespaces.values()),
        }
        if inherited := self._inherited.get(member):
            for field in ("holders", "namespaces"):
                record[field] = inherited[field] + record[field]
        arguments = [action, member.address, self._streams[member].token, self._expiry_us, json.dumps(record)]
        written = (await self._server.run([Call(_RECORD, [_NODES], arguments)]))[0]
        if action != "renew" or len(self._roster.members) < 64:
            self._roster_good_until_s = 0.0
        if not written or (action != "leave" and member not in self._own):
            raise StaleInventoryError("the node's record was lost or replaced")

    async def _read_roster(self) -> tuple[int, Roster]:
        ((now_us, expired, *records),) = await self._server.run([Call(_RECORDS, [_NODES], [])])
        roster = Roster()
        if expired:
            self.sweep_due.set()
        for record in map(json.loads, records):
            member = Member(router_pb2.Node.FromString(bytes.fromhex(record["node"])), record["load"])
            member.engines_are_down = record["engines_are_down"]
            roster.members[member.address] = member
            for holder, shard, tier in record["holders"]:
                roster.add_holder(member, (Shard(*shard), tier), holder)
            for identity in record["namespaces"]:
                roster.add_namespace(member, identity)
        return now_us, roster


@asynccontextmanager
async def redis_directory(server: Server, node_expiry_s: float) -> AsyncIterator[RedisDirectory]:
    directory = RedisDirectory(server, node_expiry_s)
    tasks = spawn(directory.sweep_when_due()), spawn(remove_format_1(server, node_expiry_s))
    try:
        yield directory
    finally:
        for task in tasks:
            task.cancel()
