"""The router's index alone: memory, insert rate, match latency and worst stalls. Prints one JSON line.

With `--index dynamo` it runs the same workload on Dynamo's RadixTree, and needs only numpy and
ai-dynamo-runtime. Building a message is outside the timers, and decoding it inside. Every answer is checked.

With `--lengths` it times a router's whole answer instead, from the serialized query to the serialized
response, for a prompt of which the nodes hold that many different lengths. Between two queries the nodes
report `--gap-ms` of events, at 1,000 a second each. Before every tenth query, a node leaves and joins again.
"""

import argparse
import asyncio
import gc
import json
import mmap
import os
from pathlib import Path
from time import perf_counter, thread_time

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
        from kvrouterd.router.index import Index
        from kvrouterd.router.matches import by_holder, leading_ones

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


class Fleet:
    """Nodes that report to a real directory, with no gRPC between."""

    def __init__(self, args):
        from kvrouterd.router.directory import MemoryDirectory
        from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, Shard, ShelfSpec

        self.args, self.random, self.directory = args, np.random.default_rng(1), MemoryDirectory()
        self.hashes = [self.random.bytes(32) for _ in range(args.lengths)]
        identity = {"model": "bench", "tenant": "", "domain": "target"}
        self.stored = ShelfSpec(identity, Shard(), (1,))
        self.events = ShelfSpec(identity | {EVENT_HASH_FIELD: "vllm"}, Shard(), (1,))
        self.keys = self.stored.router_keys(self.hashes)
        self.event_keys = self.events.router_keys([each[-8:] for each in self.hashes])
        self.members, self.pages, self.engine_pages, self.newest = {}, {}, {}, {}

    def new_keys(self, pages):
        return self.random.integers(2, 2**64, pages, np.uint64)

    async def report(self, node, *changes, tier="TIER_HOST", ranks=1, **fields):
        from kvrouterd_client._protocol.generated import router_pb2

        report = router_pb2.InventoryRequest(**fields)
        for kind, keys in changes:
            for rank in range(ranks):
                report.changes.add(shard={"index": rank, "count": ranks}, tier=tier, **{kind: keys.tobytes()})
        await self.directory.apply(self.members[node], report)

    async def join(self, node, other_pages):
        """It replaces the node's earlier run."""
        from kvrouterd.router.roster import Member
        from kvrouterd_client._protocol.generated import router_pb2

        address = f"10.0.{node // 250}.{node % 250}:7410"
        member = self.members[node] = Member(router_pb2.Node(incarnation=1, address=address))
        await self.directory.join(member)
        self.newest[node] = self.new_keys(EVENT_PAGES)
        namespaces = [{"fields": self.stored.identity}]
        await self.report(
            node, ("added", self.new_keys(other_pages)), ("added", self.newest[node]), namespaces=namespaces
        )
        await self.hold(node, 1 + node % self.args.lengths)
        if self.args.engines:
            pages = self.engine_pages[address] = int(self.random.integers(1, self.args.lengths + 1))
            namespaces = [{"fields": self.events.identity}]
            await self.report(
                node, ("added", self.event_keys[:pages]), tier="TIER_ENGINE", namespaces=namespaces
            )

    async def hold(self, node, pages):
        self.pages[self.members[node].address] = pages
        await self.report(
            node, ("added", self.keys[:pages]), ("removed", self.keys[pages:]), ranks=self.args.shards
        )

    async def churn(self, number):
        """One node's length of the prompt changes too, so that no answer is the one before."""
        nodes = self.args.nodes
        for node in self.random.integers(
            nodes, size=int(nodes * self.args.gap_ms / 2 / EVENT_PAGES)
        ).tolist():
            evicted, self.newest[node] = self.newest[node], self.new_keys(EVENT_PAGES)
            await self.report(node, ("removed", evicted), ("added", self.newest[node]))
        await self.hold(int(self.random.integers(nodes)), int(self.random.integers(1, self.args.lengths + 1)))
        if number % 10 == 9:
            await self.join(int(self.random.integers(nodes)), 1000)
        await asyncio.sleep(0)

    def check(self, call, answer):
        if call == "Match":
            assert {node: each.host_pages for each in answer.prefixes for node in each.nodes} == self.pages
            assert {
                node: each.pages for each in answer.engine_prefixes for node in each.nodes
            } == self.engine_pages
        elif call == "Route":
            assert answer.cached_pages == max(self.pages[answer.node], self.engine_pages.get(answer.node, 0))
        else:
            assert {each.node.address: each.runs[1] for each in answer.holdings} == self.pages


async def measure_answers(args):
    from prometheus_client import CollectorRegistry

    from kvrouterd.router.queries import Queries
    from kvrouterd.router.service import RouterService
    from kvrouterd.serving.weights import Weights
    from kvrouterd_client._protocol.generated import router_pb2
    from kvrouterd_client._protocol.wire import join_hashes

    fleet = Fleet(args)
    queries = Queries(fleet.directory, Weights())
    service = RouterService(fleet.directory, queries, 600, CollectorRegistry())
    gc.freeze()  # As the daemon does.
    for node in range(args.nodes):
        await fleet.join(node, args.pages // args.nodes)
    call = args.call
    request_type, response_type = (getattr(router_pb2, call + end) for end in ("Request", "Response"))
    query = (
        {"keys": fleet.keys.tobytes()}
        if call == "Locate"
        else {"model": "bench", "hashes": join_hashes(fleet.hashes)}
    )
    request = request_type(queries=[query]).SerializeToString()
    ask, samples_s = getattr(queries, call.lower()), []
    for number in range(QUERIES):
        await fleet.churn(number)
        started_s = np.array([thread_time(), perf_counter()])
        response = await service._respond(call.lower(), ask, response_type, request_type.FromString(request))
        serialized = response.SerializeToString()
        samples_s.append((thread_time(), perf_counter()) - started_s)
        fleet.check(call, response_type.FromString(serialized).answers[0])
    cpu_ms, ms = np.percentile(1e3 * np.array(samples_s), [50, 99, 100], axis=0).round(3).T.tolist()
    return vars(args) | {"ms_p50_p99_worst": ms, "cpu_ms_p50_p99_worst": cpu_ms}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", default="kvrouterd", choices=["kvrouterd", "dynamo"])
    parser.add_argument("--pages", type=int, default=10_000_000)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--lengths", type=int, help="the prompt's pages")
    parser.add_argument(
        "--call", default="Match", choices=["Match", "Route", "Locate"], help="with --lengths"
    )
    parser.add_argument("--engines", action="store_true", help="each node's engine has a length of its own")
    parser.add_argument("--shards", type=int, default=1, help="that each node stores the prompt in")
    parser.add_argument("--gap-ms", type=float, default=5)
    args = parser.parse_args()
    if args.lengths:
        report = asyncio.run(measure_answers(args))
    else:
        report = measure(Dynamo if args.index == "dynamo" else Kvrouterd, args.pages, args.nodes)
    print(json.dumps({"index": args.index} | report), flush=True)
    os._exit(0)  # Freeing gigabytes would take longer than it is worth.
