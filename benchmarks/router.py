"""A router as a process, over gRPC on loopback. Each figure is a JSON line. Run it on a quiet machine.

load     queries at a fixed rate while simulated nodes report page events
sizing   a large fleet's events, in reports of several sizes, and matches of a prompt held at every length
stalls   the slowest query while a node sends its snapshot, and while it is dropped
restart  how soon a restarted router again knows all the pages of a real node
redis    the memory that a page takes in an empty server, given as --index
"""

import argparse
import asyncio
import gc
import json
import sys
from time import perf_counter, sleep

import grpc
import numpy as np
import redis
import uvloop

from kvrouterd.cli.cluster import Cluster
from kvrouterd.node.routing.journal import REPORT_PAGES
from kvrouterd_client import Client, RouterClient
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, PROTOCOL_VERSION, join_hashes, pack

SPEC = ShelfSpec({"model": "bench", "tenant": "", "domain": "target"}, Shard(), (1,))
ROOT_PAGES = 16
PROMPTS, QUERY_STREAMS = 256, 2
random = np.random.default_rng(0)
channels = []


def show(**figures):
    print(json.dumps(figures), flush=True)


def new_hashes(pages):
    return random.integers(0, 2**64, (pages, 4), np.uint64).view("V32").ravel().tolist()


def new_keys(pages):
    return random.integers(2, 2**64, pages, np.uint64)


def open_stream(router, method):
    """It carries bytes, and has a connection of its own."""
    options = [*GRPC_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    channels.append(channel := grpc.aio.insecure_channel(router.listen, options=options))
    return channel, channel.stream_stream(f"/kvrouterd.v1.RouterService/{method}")()


def applied(router):
    return router.metric("kvrouterd_router_page_events_total")


async def until(condition):
    """Seldom, since reading the metrics takes time from the router and from this process."""
    async with asyncio.timeout(120):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.25)


class Node:
    """A simulated node: a real inventory stream, with no pool behind it."""

    def __init__(self, router, number):
        self.channel, self._call = open_stream(router, "Inventory")
        self._node = router_pb2.Node(incarnation=number + 1, address=f"127.0.0.1:{number + 1}")
        self._sequence = self.events = 0
        # The keys that it evicts next.
        self.oldest = new_keys(0)

    async def join(self):
        hello = router_pb2.InventoryRequest(node=self._node, protocol_version=PROTOCOL_VERSION)
        await self._call.write(hello.SerializeToString())
        await self._call.read()
        await self.report([], namespaces=[{"fields": SPEC.identity}])
        return self

    async def report(self, changes, **fields):
        self._sequence += 1
        report = router_pb2.InventoryRequest(sequence=self._sequence, **fields)
        for kind, keys in changes:
            report.changes.add(shard={"count": 1}, tier=common_pb2.TIER_HOST, **{kind: pack(keys)})
            self.events += len(keys)
        await self._call.write(report.SerializeToString())

    async def snapshot(self, keys):
        for start in range(0, len(keys), REPORT_PAGES):
            await self.report([("added", keys[start : start + REPORT_PAGES])])


class Fleet:
    """Every node has the root of every prompt. One has the whole prompt, and another a quarter of it."""

    def __init__(self, router, args):
        self.router, self.args, root = router, args, new_hashes(ROOT_PAGES)
        self.prompts = [root + new_hashes(args.prompt_pages - ROOT_PAGES) for _ in range(PROMPTS)]

    async def fill(self):
        self.nodes = [await Node(self.router, number).join() for number in range(self.args.nodes)]
        for node in self.nodes:
            await node.snapshot(SPEC.router_keys(self.prompts[0][:ROOT_PAGES]))
            await node.snapshot(keys := new_keys(self.args.pages // len(self.nodes)))
            node.oldest = keys[:4096].copy()
        for number, keys in enumerate(map(SPEC.router_keys, self.prompts)):
            await self.nodes[number % len(self.nodes)].snapshot(keys)
            await self.nodes[(number + 21) % len(self.nodes)].snapshot(keys[: len(keys) // 4])
        await self.settled()
        gc.freeze()

    async def settled(self):
        await until(lambda: applied(self.router) == sum(node.events for node in self.nodes))

    async def churn(self, events_per_s, seconds, pages):
        """Each report evicts as many pages as it stores. Returns the rate that the router applied."""
        started_s = perf_counter()
        every_s = pages / events_per_s
        for number in range(int(seconds / every_s)):
            await asyncio.sleep(started_s + number * every_s - perf_counter())
            node, stored = self.nodes[number % len(self.nodes)], new_keys(pages // 2)
            evicted, node.oldest = np.split(np.concatenate([node.oldest, stored]), [len(stored)])
            await node.report([("removed", evicted), ("added", stored)])
        sent = sum(node.events for node in self.nodes)
        behind, elapsed_s = sent - await asyncio.to_thread(applied, self.router), perf_counter() - started_s
        return (int(seconds / every_s) * pages - behind) / elapsed_s

    def request(self, hashes):
        """Requests that are joined make one batch."""
        if self.args.call == "Locate":
            return router_pb2.LocateRequest(queries=[{"keys": pack(SPEC.router_keys(hashes))}])
        return router_pb2.MatchRequest(queries=[{"model": "bench", "hashes": join_hashes(hashes)}])

    def check(self, answer):
        if self.args.call == "Locate":
            assert len(answer.holdings) == len(self.nodes)
        else:
            pages = answer.fleet_pages if self.args.call == "Match" else answer.prefix_pages
            assert pages == self.args.prompt_pages

    async def ask(self, per_s, batch_s, is_over):
        """Sends what is due as one batch. A query's latency starts when it was due, not when it left."""
        (channel, call), latencies_s = open_stream(self.router, self.args.call), []
        requests = [self.request(hashes).SerializeToString() for hashes in self.prompts]
        response = getattr(router_pb2, f"{self.args.call}Response")
        await channel.channel_ready()
        started_s = perf_counter()
        while not is_over():
            due = range(len(latencies_s), int((perf_counter() - started_s) * per_s) + 1)[:256]
            if len(due) < per_s * batch_s:
                await asyncio.sleep(0.001)
                continue
            await call.write(b"".join(requests[number % len(requests)] for number in due))
            answers, now_s = response.FromString(await call.read()).answers, perf_counter()
            for number, answer in zip(due, answers, strict=True):
                self.check(answer)
                latencies_s.append(now_s - started_s - number / per_s)
        await channel.close()
        return 1e3 * np.array(latencies_s)


async def load(router, args):
    await (fleet := Fleet(router, args)).fill()
    await measure(fleet, args.report_pages, args.queries)


async def sizing(router, args):
    fleet = Fleet(router, args)
    fleet.prompts = fleet.prompts[:1]
    started_s = perf_counter()
    await fleet.fill()
    for number, node in enumerate(fleet.nodes):
        await node.snapshot(SPEC.router_keys(fleet.prompts[0][: 1 + number % args.prompt_pages]))
    await fleet.settled()
    show(
        pages=router.metric("kvrouterd_router_pages"),
        seconds_to_fill=round(perf_counter() - started_s, 1),
        resident_mb=round(router.metric("process_resident_memory_bytes") / 1e6),
    )
    for report_pages, queries_per_s in ((512, 0), (512, args.queries), (256, 0), (128, 0), (64, 0)):
        await measure(fleet, report_pages, queries_per_s)
        await fleet.settled()


async def measure(fleet, report_pages, queries_per_s):
    router, args = fleet.router, fleet.args

    def cpu_s():
        used = redis.Redis.from_url(args.index).info("cpu") if args.index != "memory" else {}
        server_s = used.get("used_cpu_sys", 0) + used.get("used_cpu_user", 0)
        return np.array([router.metric("process_cpu_seconds_total"), server_s])

    def is_over():
        return perf_counter() > started_s + args.seconds

    cpu_before_s, started_s = cpu_s(), perf_counter()
    events_per_s, *streams = await asyncio.gather(
        fleet.churn(args.events, args.seconds, report_pages) if args.events else asyncio.sleep(0, 0),
        *(
            fleet.ask(queries_per_s / QUERY_STREAMS, args.batch_ms / 1e3, is_over)
            for _ in range(QUERY_STREAMS if queries_per_s else 0)
        ),
    )
    seconds, latencies_ms = perf_counter() - started_s, np.concatenate([[], *streams])
    show(
        call=args.call,
        nodes=args.nodes,
        prompt_pages=args.prompt_pages,
        report_pages=report_pages,
        queries_per_s=round(len(latencies_ms) / seconds),
        events_per_s=round(events_per_s),
        ms_p50_p99=np.percentile(latencies_ms, [50, 99]).round(1).tolist() if streams else None,
        cores_router_server=((cpu_s() - cpu_before_s) / seconds).round(2).tolist(),
    )


async def stalls(router, args):
    keys, args.pages = new_keys(args.pages), 0
    await (fleet := Fleet(router, args)).fill()
    node, pages = await Node(router, args.nodes).join(), router.metric("kvrouterd_router_pages")

    async def snapshot():
        await node.snapshot(keys)
        await until(lambda: router.metric("kvrouterd_router_pages") == pages + len(keys))

    async def drop():
        await node.channel.close()
        # The count falls at once, and the sweep of the table goes on for some seconds.
        await until(lambda: router.metric("kvrouterd_router_pages") == pages)
        await asyncio.sleep(args.seconds)

    for step in (snapshot, drop):
        task, started_s = asyncio.create_task(step()), perf_counter()
        latencies_ms = await fleet.ask(200, 0.001, task.done)
        await task
        show(
            during=step.__name__,
            pages=len(keys),
            seconds=round(perf_counter() - started_s, 1),
            ms_p50_p99_worst=np.percentile(latencies_ms, [50, 99, 100]).round(1).tolist(),
        )


def restart(cluster, router, args):
    node = cluster.node(512 * args.pages, router)
    node.wait_ready()
    with Client(node.address) as client:
        cache = client.register(model="bench", page_tokens=1, layers=[np.zeros((REPORT_PAGES, 64), np.uint8)])
        for start in range(0, args.pages, REPORT_PAGES):
            hashes = new_hashes(min(REPORT_PAGES, args.pages - start))
            assert cache.store(hashes, range(len(hashes))).result().pages == len(hashes)
    for _ in range(5):
        sleep(2)  # Or the node would take the router for one that keeps failing, and try it less often.
        router.process.kill()
        router.process.wait()
        started_s = perf_counter()
        router.start()
        router.wait_ready()
        ready_s = perf_counter() - started_s
        with RouterClient(router.listen) as gateway:
            assert gateway.match("bench", hashes).fleet_pages == len(hashes)
        assert router.metric("kvrouterd_router_pages") == args.pages
        show(pages=args.pages, seconds_from_exec_to_ready_with_all_pages=round(ready_s, 2))


async def redis_memory(router, args):
    """Keys are confined to a share of the server's hashes, which fills those as a larger index would."""
    server, node = redis.Redis.from_url(args.index), await Node(router, 0).join()
    for number, as_if_pages in enumerate((1 << 20, 1 << 23, 1 << 26, 1 << 28)):
        keys, before_bytes = new_keys(1 << 17), server.info("memory")["used_memory"]
        # Bytes 1 and 2 of a key choose its hash within a partition.
        hashes = keys.view(np.uint8).reshape(-1, 8)[:, 1:3].view("<u2")
        hashes[:] = number << 14 | hashes % ((len(keys) << 16) // as_if_pages)
        await node.snapshot(keys)
        await until(lambda: applied(router) == node.events)
        grown_bytes = server.info("memory")["used_memory"] - before_bytes
        show(as_if_pages=as_if_pages, bytes_per_page=round(grown_bytes / len(keys)))


async def run(router, args):
    try:
        await {"load": load, "sizing": sizing, "stalls": stalls, "redis": redis_memory}[args.what](
            router, args
        )
    finally:
        for channel in channels:
            await channel.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["load", "sizing", "stalls", "restart", "redis"])
    parser.add_argument("--index", default="memory")
    parser.add_argument("--call", default="Match", choices=["Match", "Route", "Locate"])
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--pages", type=int, default=1_000_000)
    parser.add_argument("--prompt-pages", type=int, default=256)
    parser.add_argument("--queries", type=int, default=3100, help="a second")
    parser.add_argument("--events", type=int, default=205_000, help="pages a second")
    parser.add_argument("--batch-ms", type=float, default=5, help="how long a stream collects queries")
    parser.add_argument("--report-pages", type=int, default=512, help="page events in each message")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    sys.setswitchinterval(0.0005)  # So that reading metrics does not delay the timing of answers.
    with Cluster(512 * args.pages if args.what == "restart" else 0) as cluster:
        # Simulated nodes send no heartbeats.
        router = cluster.router("--index", args.index, "--node-expiry", "600s")
        router.wait_ready()
        if args.what == "restart":
            restart(cluster, router, args)
        else:
            uvloop.run(run(router, args))


if __name__ == "__main__":
    main()
