"""What the benchmarks share."""

import os
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np

from kvrouterd.cli.cluster import Cluster, wait_until
from kvrouterd_client import Client, page_hashes

MIB = 1 << 20
# Layers, pages, and bytes in a page.
W1, W2, W3 = (64, 66, 16 * MIB), (28, 256, 1_835_008), (1, 4096, 64 << 10)


class Engine:
    """Random K and V tensors, with pages in shuffled slots."""

    def __init__(self, node, layers, pages, page_bytes, seed=0):
        shape = (layers, 2, pages, page_bytes // layers // 2 // 8)
        self.kv = np.random.default_rng(seed).integers(0, 1 << 63, shape)
        self.slots = np.random.default_rng(seed).permutation(pages)
        self.client = Client(node.address)
        self.cache = self.client.register(
            model="bench", page_tokens=1, layers=[tuple(layer) for layer in self.kv]
        )

    def publish(self):
        hashes = new_hashes(len(self.slots))
        assert self.cache.store(hashes, self.slots, 120).result().status == "ok"
        return hashes

    def wait_for(self, hashes):
        wait_until(lambda: self.cache.lookup(hashes).pages == len(hashes), "the router")

    def timed_load(self, writer, hashes, layerwise=False):
        """Returns the seconds to layer 0, and to the end. Every byte is checked."""
        self.kv.fill(0)
        started_s = time.perf_counter()
        load = self.cache.load(
            hashes, self.slots[: len(hashes)], timeout=120, keep=False, layerwise=layerwise
        )
        load.wait_layer(0)
        first_s = time.perf_counter() - started_s
        pages, total_s = load.result().pages, time.perf_counter() - started_s
        assert pages == len(hashes)
        for ours, theirs in zip(self.slots[:pages], writer.slots, strict=False):
            assert np.array_equal(self.kv[:, :, ours], writer.kv[:, :, theirs])
        return first_s, total_s


def new_hashes(pages):
    return page_hashes(range(pages), 1, np.random.default_rng().bytes(16))


@contextmanager
def nodes(pool_bytes, *flags_of_each):
    with Cluster(pool_bytes * len(flags_of_each)) as cluster:
        router = cluster.router()
        started = [cluster.node(pool_bytes, router, *flags) for flags in flags_of_each]
        cluster.wait_ready()
        yield started


def numpy_path(is_wanted=True):
    """Caches that are registered within it copy without the native kernel."""
    return mock.patch.dict(os.environ, {"KVROUTERD_DISABLE_KERNELS": "native"} if is_wanted else {})


def seconds(work):
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


def medians(*measures, repeats=7):
    """Interleaved, after one warm-up. A measure gives a number, or several."""
    samples = np.array([[measure() for measure in measures] for _ in range(1 + repeats)][1:])
    return np.median(samples, axis=0).tolist()


def run(benchmarks, names):
    """Runs the named functions, or all."""
    by_name = {each.__name__: each for each in benchmarks}
    if unknown := set(names) - set(by_name):
        raise SystemExit(f"{', '.join(unknown)}: choose from {', '.join(by_name)}")
    for name in names or by_name:
        by_name[name]()
