"""The store on a trace that mixes page sizes, beside an ideal LRU of the same bytes. It moves no memory.

usage: python -m benchmarks.mixed_pages
"""

import time
from collections import OrderedDict

import numpy as np

from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.store import Store
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import leading_true

KIB, MIB = 1 << 10, 1 << 20
PAGE_BYTES = (64 * KIB, 384 * KIB, 1792 * KIB, 5 * MIB, 16 * MIB)


def chats(requests, open_chats, seed=0):
    """Each request extends a chat by about 4 MiB, or at least a page. A tenth of them end their chat."""
    random = np.random.default_rng(seed)
    sizes, pages, names = [0] * open_chats, [0] * open_chats, [0] * open_chats
    for number in range(requests):
        chat = int(open_chats * random.random() ** 2)
        if not pages[chat] or random.random() < 0.1:
            sizes[chat], pages[chat], names[chat] = int(random.choice(PAGE_BYTES)), 0, number
        pages[chat] += int(random.integers(1, 2 + min(32, 8 * MIB // sizes[chat])))
        yield sizes[chat], [b"%8d%8d" % (names[chat], page) for page in range(pages[chat])]


def ideal_hit_rate(trace, pool_bytes):
    """The share of bytes that are in a prefix which is held."""
    held, used_bytes, hit_bytes, asked_bytes = OrderedDict(), 0, 0, 0
    for page_bytes, hashes in trace:
        hit_bytes += page_bytes * leading_true(np.array([each in held for each in hashes]))
        asked_bytes += page_bytes * len(hashes)
        for page_hash in reversed(hashes):
            used_bytes += page_bytes - held.pop(page_hash, 0)
            held[page_hash] = page_bytes
        while used_bytes > pool_bytes:
            used_bytes -= held.popitem(last=False)[1]
    return hit_bytes / asked_bytes


def serve(store, shelf, hashes):
    """As a node stores a prompt. Returns how many leading pages it had, and how many it added."""
    use, rows = store.policy.begin_use(), shelf.find(hashes)
    present, missing = np.flatnonzero(rows != ABSENT), np.flatnonzero(rows == ABSENT)
    store.claim(rows[present])
    store.policy.touch(rows[present], use, present)
    added = store.reserve(shelf, len(missing))
    missing = missing[: len(added)]
    added = store.seal(added, [hashes[page] for page in missing], np.zeros((len(added), 1), np.uint64))
    store.policy.touch(added, use, missing)
    store.keep(added)
    store.release(added)
    store.release(rows[present])
    return leading_true(rows != ABSENT), len(added)


def replay(trace, pool_bytes):
    """The hit rate, the bytes moved for each one stored, and the worst ratio of evicted to stored bytes."""
    evicted_bytes = []
    store = Store(
        pool_bytes,
        lambda shelf, _, rows, kept: kept or evicted_bytes.extend([shelf.page_bytes] * len(rows)),
        move=lambda *_: None,
    )
    shelves = {size: Shelf(ShelfSpec({"model": str(size)}, Shard(), (size,))) for size in PAGE_BYTES}
    hit_bytes = asked_bytes = stored_bytes = worst_ratio = 0
    for page_bytes, hashes in trace:
        evicted_bytes.clear()
        hit_pages, added_pages = serve(store, shelves[page_bytes], hashes)
        hit_bytes += hit_pages * page_bytes
        asked_bytes += len(hashes) * page_bytes
        stored_bytes += added_pages * page_bytes
        # A page cannot be evicted in part, so one that is larger than the new ones is left out.
        larger_bytes = max((each for each in evicted_bytes if each > page_bytes), default=0)
        if evicted_bytes:
            worst_ratio = max(worst_ratio, (sum(evicted_bytes) - larger_bytes) / (added_pages * page_bytes))
    store.audit()
    return hit_bytes / asked_bytes, store.host.moved_bytes / stored_bytes, worst_ratio


if __name__ == "__main__":
    for pool_mib, open_chats in ((512, 16), (2048, 64), (8192, 256)):
        trace = list(chats(40 * open_chats, open_chats))
        started_s = time.process_time()
        hit_rate, moved, worst = replay(trace, pool_mib * MIB)
        print(
            f"{pool_mib} MiB: hit rate {hit_rate:.1%} in {time.process_time() - started_s:.1f} s, "
            f"ideal {ideal_hit_rate(trace, pool_mib * MIB):.1%}; moved {moved:.2f} and evicted at most "
            f"{worst:.1f} bytes for each byte stored"
        )
