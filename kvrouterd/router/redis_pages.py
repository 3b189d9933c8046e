"""The holders of each page, as Valkey or Redis keeps them.

Pages are spread over partitions, each a hash tag, and within one over small hashes, which the server stores
compactly: `kvrouterd:2:{TAG}:<2 bytes of the key>` maps a router key to its holders' 8-byte ids. The 2 is the
format's version.

`kvrouterd:2:{TAG}:marks` has a mark for each stream that wrote to the partition: the number of its last
write, then the holders that it has written. A script changes pages and mark together, so a server that has
lost writes, to a flush or a failover, has a mark that the stream does not expect.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice

import numpy as np

from kvrouterd.router.matches import Matches, pack_rows
from kvrouterd.router.redis_server import Call, Server
from kvrouterd.router.roster import StaleInventoryError
from kvrouterd_client._protocol.wire import Digests, pack, unpack_integers

PREFIX = b"kvrouterd:2:"
# Tag number i hashes to slot 1024 i + 512, so equal ranges of a cluster's slots have equal shares.
_TAGS = (
    1768, 20261, 18360, 41271, 3453, 11199, 29098, 8591,
    265, 45842, 13409, 17891, 46093, 3635, 2912, 48623,
)  # fmt: skip
_PARTITIONS = [b"%s{%d}:" % (PREFIX, tag) for tag in _TAGS]
_MARKS = b"marks"
_SLICE_KEYS = 4096
_SWEEP_HASHES = 1024

# KEYS: the marks, then the hash of each page. ARGV: the stream's token, the number of its last write, its new
# mark, then (holder, "+" or "-", keys) any number of times. Returns 0 if writes were lost.
_CHANGE = """
local written = (redis.call('HGET', KEYS[1], ARGV[1]) or string.rep('\\0', 8)):sub(1, 8)
if written == ARGV[3]:sub(1, 8) then return 1 end
if written ~= ARGV[2] then return 0 end
local page = 1
for at = 4, #ARGV, 3 do
  local holder, keys = ARGV[at], ARGV[at + 2]
  for i = 1, #keys, 8 do
    page = page + 1
    local hash, key = KEYS[page], keys:sub(i, i + 7)
    local old, kept = redis.call('HGET', hash, key) or '', {}
    for j = 1, #old, 8 do
      if old:sub(j, j + 7) ~= holder then kept[#kept + 1] = old:sub(j, j + 7) end
    end
    if ARGV[at + 1] == '+' then kept[#kept + 1] = holder end
    if #kept > 0 then redis.call('HSET', hash, key, table.concat(kept)) else redis.call('HDEL', hash, key) end
  end
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
return 1
"""
# KEYS: the hash of each page. ARGV: their keys.
_MATCH = """
local found = {}
for page = 1, #KEYS do
  found[page] = redis.call('HGET', KEYS[page], ARGV[1]:sub(8 * page - 7, 8 * page)) or ''
end
return found
"""
# KEYS: the marks, then the hashes to clean. ARGV: the live holders, and the newest id that the list covers.
# A mark goes with any of its holders. So a stream notices if a failover made one of them look dead.
_SWEEP = """
local live, newest = {}, tonumber(ARGV[2])
for i = 1, #ARGV[1], 8 do live[ARGV[1]:sub(i, i + 7)] = true end
local function living(holders)
  local kept = {}
  for i = 1, #holders, 8 do
    local holder = holders:sub(i, i + 7)
    if live[holder] or struct.unpack('<I8', holder) > newest then kept[#kept + 1] = holder end
  end
  return table.concat(kept)
end
local marks = redis.call('HGETALL', KEYS[1])
for i = 1, #marks, 2 do
  local holders = marks[i + 1]:sub(9)
  if living(holders) ~= holders then redis.call('HDEL', KEYS[1], marks[i]) end
end
for at = 2, #KEYS do
  local entries = redis.call('HGETALL', KEYS[at])
  for i = 1, #entries, 2 do
    local kept = living(entries[i + 1])
    if kept == '' then redis.call('HDEL', KEYS[at], entries[i])
    elseif kept ~= entries[i + 1] then redis.call('HSET', KEYS[at], entries[i], kept) end
  end
end
"""


@dataclass
class _Pending:
    """The unsent changes of one partition."""

    hashes: list[bytes] = field(default_factory=list)
    arguments: list[bytes] = field(default_factory=list)


class PageWriter:
    """Writes one stream's changes in order. After any error it must not be used again."""

    def __init__(self, server: Server, token: bytes) -> None:
        self.token = token
        self._server = server
        self._holders: set[bytes] = set()
        # How many writes each partition has had, if any.
        self._writes: dict[bytes, int] = {}
        self._pending: dict[bytes, _Pending] = defaultdict(_Pending)
        self._pending_keys = 0

    async def change(self, holder: int, keys: Digests, is_added: bool) -> None:
        """Some of it may wait for `flush`."""
        packed_holder = struct.pack("<Q", holder)
        self._holders.add(packed_holder)
        for start in range(0, len(keys), _SLICE_KEYS):
            part = keys[start : start + _SLICE_KEYS]
            for partition, _, packed in _partitioned(part):
                pending = self._pending[partition]
                pending.hashes += _hashes(partition, packed)
                pending.arguments += [packed_holder, b"+" if is_added else b"-", packed]
            self._pending_keys += len(part)
            if self._pending_keys >= _SLICE_KEYS:
                await self.flush()

    async def flush(self) -> None:
        """Raises StaleInventoryError if any partition lacks an earlier write."""
        holders, calls = b"".join(self._holders), []
        for partition in self._writes.keys() | self._pending.keys():
            before, pending = self._writes.get(partition, 0), self._pending[partition]
            after = self._writes[partition] = before + bool(pending.hashes)
            marks = struct.pack("<Q", before), struct.pack("<Q", after) + holders
            keys = [partition + _MARKS, *pending.hashes]
            calls.append(Call(_CHANGE, keys, [self.token, *marks, *pending.arguments]))
        self._pending.clear()
        self._pending_keys = 0
        if not all(await self._server.run(calls)):
            raise StaleInventoryError("the index's server has lost data")


async def match_pages(server: Server, keys: Digests, lengths: Iterable[int]) -> list[Matches]:
    parts = list(_partitioned(keys))
    answers = await server.run(
        [Call(_MATCH, _hashes(partition, packed), [packed]) for partition, _, packed in parts]
    )
    by_page = [b""] * len(keys)
    for (_, positions, _), answer in zip(parts, answers, strict=True):
        for position, holders in zip(positions, answer, strict=True):
            by_page[position] = holders
    pages = iter(by_page)
    return [_matches(islice(pages, length)) for length in lengths]


async def sweep_pages(server: Server, live_holders: list[int], newest_holder: int) -> None:
    """Removes the holders up to `newest_holder` that are not live."""
    arguments = [pack(np.array(live_holders, np.uint64)), newest_holder]

    def clean(partition: bytes, hashes: Iterable[bytes]) -> Call:
        return Call(_SWEEP, [partition + _MARKS, *hashes], arguments)

    async for names in server.scan(PREFIX + b"{*}:??", _SWEEP_HASHES):
        by_partition = groupby(sorted(names), key=lambda name: name[:-2])
        await server.run([clean(partition, hashes) for partition, hashes in by_partition])
    # A partition may have marks and no pages.
    await server.run([clean(partition, []) for partition in _PARTITIONS])


def _matches(holders_by_page: Iterator[bytes]) -> Matches:
    runs = [(packed, len(list(run))) for packed, run in groupby(holders_by_page)]
    holders, places = np.unique(unpack_integers(b"".join(packed for packed, _ in runs)), return_inverse=True)
    flags = np.zeros((len(holders), len(runs)), np.bool_)
    flags[places, np.arange(len(runs)).repeat([len(packed) // 8 for packed, _ in runs])] = True
    return Matches(holders, np.array([0, *accumulate(pages for _, pages in runs)]), pack_rows(flags))


def _hashes(partition: bytes, packed_keys: bytes) -> list[bytes]:
    """The name of each key's hash. A key's first byte has chosen the partition."""
    return [partition + packed_keys[at : at + 2] for at in range(1, len(packed_keys), 8)]


def _partitioned(keys: Digests) -> Iterator[tuple[bytes, list[int], bytes]]:
    """Each partition that has any of the keys, with their positions and the keys, packed."""
    numbers = keys % np.uint64(len(_PARTITIONS))
    for number in np.unique(numbers).tolist():
        positions = np.flatnonzero(numbers == number)
        yield _PARTITIONS[number], positions.tolist(), pack(keys[positions])
