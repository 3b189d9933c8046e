"""The index in Valkey or Redis, so that routers keep nothing of their own.

Pages are spread over partitions, each a hash tag, and within one over small hashes, which the server stores
compactly: `kvrouterd:1:{PARTITION}:<2 bytes of the key>` maps a router key to its holders' 8-byte ids. One
more hash has a record for each node. A holder counts only while a record names it, and a sweep removes the
rest. The 1 is the format's version. Everything here can be rebuilt from the nodes.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import struct
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate, groupby, islice
from typing import Any

import numpy as np
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from kvrouterd.errors import StartupError
from kvrouterd.router.directory import DirectoryUnavailableError, note_report
from kvrouterd.router.matches import Matches, pack_rows
from kvrouterd.router.roster import Member, Roster, StaleInventoryError
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.identity import Shard, digest
from kvrouterd_client._protocol.wire import Digests, pack, unpack_digests, unpack_integers

log = logging.getLogger(__name__)

_PARTITIONS = 16
_PREFIX = "kvrouterd:1:"
_NODES = _PREFIX + "{nodes}"
_SLICE_KEYS = 4096
_TIMEOUT_S = 0.8
_ROSTER_AGE_S = 0.02
_SWEEP_DELAY_S = 1.0

# ARGV: a new epoch, then (holder, "+" or "-", keys) any number of times. Returns the partition's epoch, which
# changes if its data was lost.
_CHANGE = """
for at = 2, #ARGV, 3 do
  local holder, keys = ARGV[at], ARGV[at + 2]
  for i = 1, #keys, 8 do
    local hash, key = KEYS[1] .. ':' .. keys:sub(i + 1, i + 2), keys:sub(i, i + 7)
    local old, kept = redis.call('HGET', hash, key) or '', {}
    for j = 1, #old, 8 do
      if old:sub(j, j + 7) ~= holder then kept[#kept + 1] = old:sub(j, j + 7) end
    end
    if ARGV[at + 1] == '+' then kept[#kept + 1] = holder end
    if #kept > 0 then redis.call('HSET', hash, key, table.concat(kept)) else redis.call('HDEL', hash, key) end
  end
end
redis.call('SET', KEYS[1], ARGV[1], 'NX')
return redis.call('GET', KEYS[1])
"""
_MATCH = """
local found = {}
for i = 1, #ARGV[1], 8 do
  local key = ARGV[1]:sub(i, i + 7)
  found[#found + 1] = redis.call('HGET', KEYS[1] .. ':' .. key:sub(2, 3), key) or ''
end
return found
"""
# ARGV: the live holders, the newest id that the list covers, then the hashes to clean.
_SWEEP = """
local live, newest = {}, tonumber(ARGV[2])
for i = 1, #ARGV[1], 8 do live[ARGV[1]:sub(i, i + 7)] = true end
for at = 3, #ARGV do
  local entries = redis.call('HGETALL', ARGV[at])
  for i = 1, #entries, 2 do
    local old, kept = entries[i + 1], {}
    for j = 1, #old, 8 do
      local holder = old:sub(j, j + 7)
      if live[holder] or struct.unpack('<I8', holder) > newest then kept[#kept + 1] = holder end
    end
    if #kept == 0 then redis.call('HDEL', ARGV[at], entries[i])
    elseif 8 * #kept < #old then redis.call('HSET', ARGV[at], entries[i], table.concat(kept)) end
  end
end
"""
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
local id = math.max(clock[1] * 1000000 + clock[2], (redis.call('GET', KEYS[1] .. ':last') or 0) + 1)
redis.call('SET', KEYS[1] .. ':last', string.format('%.0f', id))
return id
"""

_Call = tuple[str, str, Sequence[Any]]  # A script, its key and its arguments.


class RedisDirectory:
    def __init__(self, url: str, node_expiry_s: float) -> None:
        self.index_id = digest(url)
        self._url, self._expiry_us = url, int(1e6 * node_expiry_s)
        self._client: Any = None
        # The streams that this router serves: each one's token, and the epochs that its pages are in.
        self._own = Roster()
        self._streams: dict[Member, tuple[bytes, dict[int, bytes]]] = {}
        # A node's record from before it changed routers. That still answers until the new snapshot is in.
        self._inherited: dict[Member, dict[str, Any]] = {}
        self._roster, self._roster_good_until_s = Roster(), 0.0
        self._reading, self._connecting = asyncio.Lock(), asyncio.Lock()
        self.sweep_due = asyncio.Event()

    async def join(self, member: Member) -> None:
        if earlier := self._own.members.get(member.address):
            self._own.remove(earlier)
        self._own.members[member.address] = member
        self._streams[member] = secrets.token_bytes(16), {}
        if stored := await self._client_call("HGET", _NODES, member.address):
            record = json.loads(stored[24:])
            if router_pb2.Node.FromString(bytes.fromhex(record["node"])) == member.node:
                self._inherited[member] = record
            self.sweep_due.set()
        await self._write_record("join", member)

    async def apply(self, member: Member, report: router_pb2.InventoryRequest) -> None:
        note_report(self._own, member, report)
        for change in report.changes:
            if (kind := member.kind_of(change)) not in member.holders:
                (holder,) = await self._run([(_NEW_HOLDER, _NODES, [])])
                if member in self._own:
                    self._own.add_holder(member, kind, holder)
        await self._write_record("renew", member)
        pending: list[list[bytes]] = [[] for _ in range(_PARTITIONS)]
        pending_keys = 0
        for change in report.changes:
            holder = struct.pack("<Q", member.holders[member.kind_of(change)])
            keys, sign = (
                unpack_digests(change.added or change.removed),
                b"+" if change.HasField("added") else b"-",
            )
            for start in range(0, len(keys), _SLICE_KEYS):
                for partition, _, packed in _partitioned(keys[start : start + _SLICE_KEYS]):
                    pending[partition] += [holder, sign, packed]
                if (pending_keys := pending_keys + len(keys)) >= _SLICE_KEYS:
                    await self._write_pages(member, pending)
                    pending, pending_keys = [[] for _ in range(_PARTITIONS)], 0
        # Also with no changes: this is how a heartbeat notices that a server was flushed.
        await self._write_pages(member, pending)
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
        parts = list(_partitioned(keys))
        answers = await self._run(
            [(_MATCH, _partition_key(partition), [packed]) for partition, _, packed in parts]
        )
        by_page = [b""] * len(keys)
        for (_, positions, _), answer in zip(parts, answers, strict=True):
            for position, holders in zip(positions, answer, strict=True):
                by_page[position] = holders
        pages = iter(by_page)
        return [_matches(islice(pages, length)) for length in lengths]

    async def sweep_when_due(self) -> None:
        while True:
            await self.sweep_due.wait()
            self.sweep_due.clear()
            await asyncio.sleep(_SWEEP_DELAY_S)
            try:
                await self._sweep()
            except DirectoryUnavailableError:
                self.sweep_due.set()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _sweep(self) -> None:
        now_us, roster = await self._read_roster()
        # A holder that is younger may not be in its node's record yet.
        newest = now_us - int(1e6 * _SWEEP_DELAY_S)
        live, hashes = pack(np.array(list(roster.holders), np.uint64)), list[bytes]()

        async def clean() -> None:
            by_partition = groupby(sorted(hashes), key=lambda name: name[:-3])
            await self._run([(_SWEEP, key, [live, newest, *names]) for key, names in by_partition])
            hashes.clear()

        with _translated_errors():
            async for name in (await self._connected()).scan_iter(match=_PREFIX + "{[0-9]*}:??", count=1024):
                hashes.append(name)
                if len(hashes) >= 1024:
                    await clean()
        await clean()

    async def _write_pages(self, member: Member, changes: list[list[bytes]]) -> None:
        calls = [
            (_CHANGE, _partition_key(number), [secrets.token_bytes(8), *each])
            for number, each in enumerate(changes)
        ]
        known = self._streams[member][1]
        for partition, epoch in enumerate(await self._run(calls)):
            if known.setdefault(partition, epoch) != epoch:
                raise StaleInventoryError("the index's server has lost data")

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
        arguments = [action, member.address, self._streams[member][0], self._expiry_us, json.dumps(record)]
        written = (await self._run([(_RECORD, _NODES, arguments)]))[0]
        if action != "renew" or len(self._roster.members) < 64:
            self._roster_good_until_s = 0.0
        if not written or (action != "leave" and member not in self._own):
            raise StaleInventoryError("the node's record was lost or replaced")

    async def _read_roster(self) -> tuple[int, Roster]:
        ((now_us, expired, *records),), roster = await self._run([(_RECORDS, _NODES, [])]), Roster()
        if expired:
            self.sweep_due.set()
        for record in map(json.loads, records):
            member = Member(router_pb2.Node.FromString(bytes.fromhex(record["node"])), record["load"])
            member.engines_are_down = record.get("engines_are_down", False)  # Older routers write none.
            roster.members[member.address] = member
            for holder, shard, tier in record["holders"]:
                roster.add_holder(member, (Shard(*shard), tier), holder)
            for identity in record["namespaces"]:
                roster.add_namespace(member, identity)
        return now_us, roster

    async def _run(self, calls: Sequence[_Call]) -> list[Any]:
        with _translated_errors():
            pipeline = (await self._connected()).pipeline(transaction=False)
            for script, key, arguments in calls:
                pipeline.execute_command("EVAL", script, 1, key, *arguments)
            return list(await pipeline.execute())

    async def _client_call(self, *command: Any) -> Any:
        with _translated_errors():
            return await (await self._connected()).execute_command(*command)

    async def _connected(self) -> Any:
        async with self._connecting:
            if self._client is None:
                client: Any = Redis.from_url(self._url, **_client_options())
                try:
                    if (await client.info("cluster")).get("cluster_enabled"):
                        self._client = RedisCluster.from_url(self._url, **_client_options())
                    else:
                        self._client = Redis.from_url(self._url, **_client_options())
                finally:
                    await client.aclose()
            return self._client


@asynccontextmanager
async def redis_directory(url: str, node_expiry_s: float) -> AsyncIterator[RedisDirectory]:
    try:
        Redis.from_url(url)
    except ValueError as error:
        raise StartupError(f"--index is not a usable URL: {error}") from None
    directory = RedisDirectory(url, node_expiry_s)
    sweeper = spawn(directory.sweep_when_due())
    try:
        yield directory
    finally:
        sweeper.cancel()
        await directory.close()


def _client_options() -> dict[str, Any]:
    # One retry, for a pooled connection that a restart broke. Every script may safely run twice.
    return {
        "socket_timeout": _TIMEOUT_S,
        "socket_connect_timeout": _TIMEOUT_S,
        "retry": Retry(NoBackoff(), 1),
        "max_connections": 4096,
    }


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except (RedisError, RedisClusterException, OSError) as error:
        raise DirectoryUnavailableError(f"the index's server: {str(error)[-200:]}") from None


def _matches(holders_by_page: Iterator[bytes]) -> Matches:
    runs = [(packed, len(list(run))) for packed, run in groupby(holders_by_page)]
    holders, places = np.unique(unpack_integers(b"".join(packed for packed, _ in runs)), return_inverse=True)
    flags = np.zeros((len(holders), len(runs)), np.bool_)
    flags[places, np.arange(len(runs)).repeat([len(packed) // 8 for packed, _ in runs])] = True
    return Matches(holders, np.array([0, *accumulate(pages for _, pages in runs)]), pack_rows(flags))


def _partition_key(partition: int) -> str:
    return f"{_PREFIX}{{{partition}}}"


def _partitioned(keys: Digests) -> Iterator[tuple[int, list[int], bytes]]:
    """Each partition that has any of the keys, with their positions and the keys, packed."""
    partitions = keys % np.uint64(_PARTITIONS)
    for partition in np.unique(partitions).tolist():
        positions = np.flatnonzero(partitions == partition)
        yield partition, positions.tolist(), pack(keys[positions])
