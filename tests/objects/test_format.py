"""Objects, and which of them are over a limit."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.node.objects.limits import Limits
from kvrouterd.pools.objects.bucket import Listed
from kvrouterd.pools.objects.format import Header, Key, decode, encode
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from tests.support import new_hashes, random_bytes

BANDS = (4096, 12289)


def floats(pages):
    """Normal values in bfloat16, as KV is, and one odd byte."""
    values = np.random.default_rng(0).standard_normal((pages, sum(BANDS) // 2 + 1), np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)[:, : sum(BANDS)]


def new_object(pages, tenant=""):
    spec = ShelfSpec({"model": "../m", "tenant": tenant}, Shard(), BANDS)
    checksums = np.arange(2 * len(pages), dtype=np.uint64).reshape(-1, 2) + np.uint64(1 << 63)
    return encode(spec, new_hashes(len(pages)), checksums, pages)


def read_back(name, data):
    header, body = Header.parse(data[: Key.parse(name).header_bytes]), np.frombuffer(data, np.uint8)
    pages = np.empty((len(header.hashes), header.spec.page_bytes), np.uint8)
    for (page, band), start in np.ndenumerate(header.chunk_starts):
        first, last = header.spec.band_starts[band : band + 2]
        decode(header.codec, body[start : start + header.chunk_bytes[page, band]], pages[page, first:last])
    return header, pages


@pytest.mark.parametrize(
    ("pages", "codec", "most_share"),
    [
        (random_bytes(5, sum(BANDS)), "raw", 1.01),
        (floats(5), "zstd-planes", 0.8),
        (np.resize(random_bytes(1001), (5, sum(BANDS))), "zstd", 0.2),
    ],
    ids=["noise", "floats", "repeats"],
)
def test_pages_are_compressed_where_it_pays_and_come_back(pages, codec, most_share):
    name, written, data = new_object(pages)
    header, decoded = read_back(name, data)
    assert header.codec == codec and len(data) <= most_share * pages.size and ".." not in name
    assert np.array_equal(decoded, pages) and np.array_equal(header.checksums, written.checksums)


NAME, _, DATA = new_object(floats(2))


@given(st.integers(0, len(DATA) - 1), st.integers(1, 255))
def test_damage_to_a_header_is_refused_and_to_a_chunk_raises_nothing_else(position, bits):
    damaged = bytearray(DATA)
    damaged[position] ^= bits
    try:
        read_back(NAME, bytes(damaged))
    except ValueError:
        return
    assert position >= Key.parse(NAME).header_bytes


def test_the_oldest_objects_are_over_a_size_an_age_or_a_tenants_quota():
    listing = [Listed(new_object(floats(1), tenant)[0], 10, time_s) for time_s, tenant in enumerate("ababab")]
    listing.append(Listed("v1/somebody/elses/file", 1000, 0))

    def excess(size_bytes=1000, age_s=1000, **quotas):
        over = asyncio.run(Limits(size_bytes, age_s, lambda: quotas).excess(listing, 6))
        return [number for number, each in enumerate(listing) if each.name in over]

    assert excess() == []
    assert excess(size_bytes=45) == excess(age_s=4.5) == [0, 1]
    assert excess(b=10) == excess(size_bytes=40, b=10) == [1, 3]


def test_the_event_loop_runs_while_a_large_store_is_held_to_its_limits():
    async def turns():
        listing = [Listed(NAME, 10, time_s) for time_s in range(10_000)]
        task, count = asyncio.create_task(Limits(1000, 1e9, dict).excess(listing, 0)), 0
        while not task.done():
            count += 1
            await asyncio.sleep(0)
        assert len(task.result()) == 9900
        return count

    assert asyncio.run(turns()) >= 10
