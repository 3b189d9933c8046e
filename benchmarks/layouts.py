"""Layer-wise against plain loads, and spans across gaps against packing. Run it on a quiet machine.

Each pair of figures comes from interleaved repeats on one cluster. Every byte is checked.
"""

import statistics
import sys
import time
from contextlib import contextmanager

import numpy as np

from kvrouterd.cli.cluster import Cluster, wait_until
from kvrouterd_client import Client, page_hashes

MIB = 1 << 20
REPEATS = 15


class Engine:
    def __init__(self, node, layers, pages, page_bytes, seed):
        shape = (layers, 2, pages, page_bytes // layers // 2 // 8)
        self.kv = np.random.default_rng(seed).integers(0, 1 << 63, shape)
        self.slots = np.random.default_rng(seed).permutation(pages)
        self.client = Client(node.address)
        self.cache = self.client.register(
            model="bench", page_tokens=1, layers=[tuple(layer) for layer in self.kv]
        )

    def timed_load(self, writer, hashes, layerwise):
        """Returns the seconds to layer 0, and to the end."""
        self.kv.fill(0)
        started_s = time.perf_counter()
        load = self.cache.load(hashes, self.slots, timeout=60, keep=False, layerwise=layerwise)
        load.wait_layer(0)
        first_s = time.perf_counter() - started_s
        pages, total_s = load.result().pages, time.perf_counter() - started_s
        assert pages == len(hashes)
        for ours, theirs in zip(self.slots, writer.slots, strict=True):
            assert np.array_equal(self.kv[:, :, ours], writer.kv[:, :, theirs])
        return first_s, total_s


@contextmanager
def loaded_cluster(layers, pages, page_bytes, reader_flags, gap_after=0):
    """With `gap_after`, a page of another prompt lies after each so many pages in the owner's pool."""
    pool_bytes = 2 * pages * page_bytes + 64 * MIB
    with Cluster(pool_bytes * (1 + len(reader_flags))) as cluster:
        router = cluster.router()
        nodes = [cluster.node(pool_bytes, router, *flags) for flags in [(), *reader_flags]]
        cluster.wait_ready()
        writer, *readers = (Engine(node, layers, pages, page_bytes, seed) for seed, node in enumerate(nodes))
        hashes, others = page_hashes(range(pages), 1), page_hashes(range(pages), 1, b"other")
        for start in range(0, pages, gap_after or pages):
            run = slice(start, start + (gap_after or pages))
            writer.cache.store(hashes[run], writer.slots[run], 60).result()
            writer.cache.store(others[start : start + bool(gap_after)], [0] * bool(gap_after)).result()
        wait_until(lambda: readers[0].cache.lookup(hashes).pages == pages, "the router")
        yield writer, readers, hashes
        for engine in (writer, *readers):
            engine.client.close()


def medians(*loads):
    samples = [[load() for load in loads] for _ in range(1 + REPEATS)][1:]
    return [
        [statistics.median(times) for times in zip(*each, strict=True)] for each in zip(*samples, strict=True)
    ]


def layerwise(name, layers, pages, page_bytes):
    with loaded_cluster(layers, pages, page_bytes, [()]) as (writer, (reader,), hashes):
        (_, plain_s), (first_s, total_s) = medians(
            lambda: reader.timed_load(writer, hashes, False), lambda: reader.timed_load(writer, hashes, True)
        )
    print(
        f"{name}: plain {1000 * plain_s:.0f} ms,",
        f"layer-wise {1000 * total_s:.0f} ms ({total_s / plain_s - 1:+.0%}),",
        f"layer 0 at {first_s / total_s:.0%}",
    )


def spans(name, gap_after, pages=4096, page_bytes=64 << 10):
    with loaded_cluster(1, pages, page_bytes, [(), ("--span-gaps",)], gap_after) as (
        writer,
        (off, on),
        hashes,
    ):
        times = medians(
            lambda: off.timed_load(writer, hashes, False), lambda: on.timed_load(writer, hashes, False)
        )
    off_rate, on_rate = (pages * page_bytes / total_s / 1e9 for _, total_s in times)
    print(f"{name}: {off_rate:.2f} GB/s without --span-gaps, {on_rate:.2f} GB/s with it")


if __name__ == "__main__":
    if "spans" not in sys.argv:
        layerwise("32 layers, 512 MiB", 32, 256, 2 * MIB)
        layerwise("W1", 64, 66, 16 * MIB)
        layerwise("W2", 28, 256, 1_835_008)
    if "layerwise" not in sys.argv:
        spans("fresh pool", 0)
        spans("a gap after every 8 pages", 8)
        spans("a gap after every page", 1)
