"""The router's index alone: memory, insert rate, match latency and worst stalls. Prints one JSON line.

With `--index dynamo` it runs the same workload on Dynamo's RadixTree, and needs only numpy and
ai-dynamo-runtime. Building a message is outside the timers, and decoding it inside. Every answer is checked.
"""

import argparse
import gc
import json
import mmap
import os
from pathlib import Path
from time import perf_counter

import numpy as np

ROOT_PAGES, LONG_PAGES, EVENT_PAGES = 16, 2048, 64
QUERIES = 1000


class Workload:
    """Every node has one root. Below it, half of the pages are in long chains, and half in short ones."""

    def __init__(self, pages, nodes):
        random, self.nodes = np.random.default_rng(1), nodes

        def keys(*shape):
            return random.integers(1, 2**64, shape, dtype=np.uint64)

        self.root = keys(ROOT_PAGES)
        self.long = keys(pages // 2 // (LONG_PAGES - ROOT_PAGES), LONG_PAGES - ROOT_PAGES)
        self.short = keys((pages - self.long.size) // EVENT_PAGES, EVENT_PAGES)
        self.pages = ROOT_PAGES + self.long.size + self.short.size

    def depths(self, chain):
        """The three nodes that hold a long chain, and how far."""
        return {(chain + step) % self.nodes: depth for step, depth in ((0, LONG_PAGES), (21, 512), (42, 128))}

    def events(self):
        """A node, the key before the new ones, and the new keys."""
        for node in range(self.nodes):
            yield node, None, self.root
        for number, chain in enumerate(self.long):
            for node, depth in self.depths(number).items():
                held = chain[: depth - ROOT_PAGES]
                for start in range(0, len(held), EVENT_PAGES):
                    parent = held[start - 1] if start else self.root[-1]
                    yield node, int(parent), held[start : start + EVENT_PAGES]
        for number, chain in enumerate(self.short):
            yield number % self.nodes, int(self.root[-1]), chain

    def query(self, chain, pages):
        """The keys, and each node's prefix length."""
        lengths = dict.fromkeys(range(self.nodes), ROOT_PAGES)
        lengths |= {node: min(depth, pages) for node, depth in self.depths(chain).items()}
        return np.concatenate([self.root, self.long[chain, : pages - ROOT_PAGES]]), lengths


class Kvrouterd:
    def __init__(self, nodes):
        from kvrouterd.router.index import Index, by_holder, leading_ones

        self.index, self._by_holder, self._leading_ones = Index(), by_holder, leading_ones
        for _ in range(nodes):
            self.index.add_holder()
        self.drop, self.sweep = self.index.drop_holder, self.index.sweep

    def event(self, parent, keys):
        return keys.tobytes()

    def store(self, node, event):
        self.index.add(node, np.frombuffer(event, np.uint64))

    def query(self, keys):
        return keys.tobytes()

    def match(self, query):
        return self._by_holder(self.index.match(np.frombuffer(query, np.uint64), [len(query) // 8])[0])

    def lengths(self, answer):
        return {node: self._leading_ones(pages) for node, pages in answer.items()}


class Dynamo:
    def __init__(self, nodes):
        from dynamo._core import RadixTree

        self._tree = RadixTree()
        self.store, self.drop, self.sweep = self._tree.apply_event, self._tree.remove_worker, lambda: False

    def event(self, parent, keys):
        blocks = [{"block_hash": key, "tokens_hash": key} for key in keys.tolist()]
        event = {"event_id": 1, "data": {"stored": {"parent_hash": parent, "blocks": blocks}}}
        return json.dumps(event, separators=(",", ":")).encode()

    def query(self, keys):
        return keys.tolist()

    def match(self, query):
        return self._tree.find_matches(query).scores

    def lengths(self, answer):
        return {node: depth for (node, _), depth in answer.items()}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def timed(call, *arguments):
    started_s = perf_counter()
    answer = call(*arguments)
    return perf_counter() - started_s, answer


def measure(kind, pages, nodes):
    workload = Workload(pages, nodes)
    kind(1)  # Imports are not the index's memory.
    gc.freeze()  # As the daemon does.
    before_bytes, index = resident_bytes(), kind(nodes)
    total_s = worst_s = placements = 0
    for node, parent, keys in workload.events():
        seconds, _ = timed(index.store, node, index.event(parent, keys))
        total_s, worst_s, placements = total_s + seconds, max(worst_s, seconds), placements + len(keys)
    report = {
        "pages": workload.pages,
        "nodes": nodes,
        "bytes_per_page": round((resident_bytes() - before_bytes) / workload.pages, 1),
        "inserts_per_s": round(placements / total_s),
        "worst_insert_ms": round(1e3 * worst_s, 1),
    }
    random = np.random.default_rng(2)
    for length in (64, 512, LONG_PAGES):
        samples_s = []
        for chain in random.integers(len(workload.long), size=QUERIES).tolist():
            keys, lengths = workload.query(chain, length)
            seconds, answer = timed(index.match, index.query(keys))
            assert index.lengths(answer) == lengths
            samples_s.append(seconds)
        report[f"match_{length}_us_p50_p99"] = (1e6 * np.percentile(samples_s, [50, 99])).round(1).tolist()
    steps_s, more = [timed(index.drop, 0)[0]], True
    assert 0 not in index.lengths(index.match(index.query(workload.query(0, LONG_PAGES)[0])))
    while more:
        seconds, more = timed(index.sweep)
        steps_s.append(seconds)
    return report | {"worst_drop_step_ms": round(1e3 * max(steps_s), 1), "drop_ms": round(1e3 * sum(steps_s))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", default="kvrouterd", choices=["kvrouterd", "dynamo"])
    parser.add_argument("--pages", type=int, default=10_000_000)
    parser.add_argument("--nodes", type=int, default=64)
    args = parser.parse_args()
    report = measure(Dynamo if args.index == "dynamo" else Kvrouterd, args.pages, args.nodes)
    print(json.dumps({"index": args.index} | report), flush=True)
    os._exit(0)  # Freeing gigabytes would take longer than it is worth.
