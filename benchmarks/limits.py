"""Time and memory at a usual size and at ten times it. It starts its own router and two nodes on loopback.

Each row is the median of five runs. Linear growth is a ratio of at most 10.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from kvrouterd.cli.cluster import Cluster, Daemon, wait_until
from kvrouterd_client import Client, page_hashes

POOL_BYTES = 256 << 20
Scenario = Callable[[int, Daemon, Daemon, ExitStack], Callable[[], None]]


def register(node: Daemon, stack: ExitStack, layers: Any, model: str = "limits") -> Any:
    return stack.enter_context(Client(node.address)).register(model=model, page_tokens=1, layers=layers)


def new_hashes(pages: int) -> list[bytes]:
    return page_hashes(range(pages), 1, salt=uuid.uuid4().bytes)


def moving(pages: int, layers: Any, a: Daemon, b: Daemon, stack: ExitStack) -> Callable[[], None]:
    """Stores a prompt on one node, and loads it on the other."""
    writer, reader = register(a, stack, layers), register(b, stack, layers)
    prompts = [new_hashes(pages) for _ in range(5)]

    def run() -> None:
        hashes = prompts.pop()
        hint = {"source_control_endpoint": a.listen, "block_hashes": [int.from_bytes(hashes[0][:8])]}
        assert writer.store(hashes, range(pages), timeout=60).result().pages == pages
        assert reader.load(hashes, range(pages), timeout=60, keep=False, hint=hint).result().pages == pages

    return run


def pages(count: int, *rest: Any) -> Callable[[], None]:
    return moving(count, [np.zeros((count, 64), np.uint8)], *rest)


def layers(count: int, *rest: Any) -> Callable[[], None]:
    return moving(64, [np.zeros((64, 256), np.uint8) for _ in range(count)], *rest)


def parts(count: int, *rest: Any) -> Callable[[], None]:
    return moving(64, [[np.zeros((64, 256), np.uint8) for _ in range(count)] for _ in range(32)], *rest)


def using_all(caches: list[Any]) -> Callable[[], None]:
    """Each stores 16 pages and looks for 17, all at once."""
    prompts = [[new_hashes(17) for _ in caches] for _ in range(5)]

    def run() -> None:
        work = list(zip(caches, prompts.pop(), strict=True))
        stores = [cache.store(hashes[:16], range(16), timeout=60) for cache, hashes in work]
        assert all(each.result().pages == 16 for each in stores)
        lookups = [cache.start_lookup(hashes, timeout=60) for cache, hashes in work]
        assert all(each.result().pages == 16 for each in lookups)

    return run


LAYERS = [np.zeros((16, 64), np.uint8)]


def namespaces(count: int, a: Daemon, _: Daemon, stack: ExitStack) -> Callable[[], None]:
    client = stack.enter_context(Client(a.address))
    return using_all(
        [client.register(model=f"m{each}", page_tokens=1, layers=LAYERS) for each in range(count)]
    )


def clients(count: int, a: Daemon, _: Daemon, stack: ExitStack) -> Callable[[], None]:
    return using_all([register(a, stack, LAYERS) for _ in range(count)])


def operations(count: int, a: Daemon, _: Daemon, stack: ExitStack) -> Callable[[], None]:
    return using_all([register(a, stack, LAYERS)] * count)


def claims(count: int, a: Daemon, _: Daemon, stack: ExitStack) -> Callable[[], None]:
    cache, prompts = register(a, stack, LAYERS), [new_hashes(16) for _ in range(count)]
    assert all(cache.store(hashes, range(16)).result().pages == 16 for hashes in prompts)

    def run() -> None:
        held = [cache.claim(hashes, timeout=60) for hashes in prompts]
        assert all(each.result().pages == 16 for each in held) and all(each.release() for each in held)

    return run


USUAL: dict[Scenario, int] = {
    pages: 8192,
    layers: 80,
    parts: 4,
    namespaces: 100,
    clients: 8,
    operations: 256,
    claims: 256,
}


def private_mib(node: Daemon) -> float:
    return (
        int(Path(f"/proc/{node.process.pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024
    )


def measure(scenario: Scenario, usual: int) -> Iterator[tuple[float, float]]:
    """Milliseconds, and the storing node's growth since it started, at each size."""
    with Cluster(2 * POOL_BYTES) as cluster:
        router = cluster.router()
        a, b = cluster.node(POOL_BYTES, router), cluster.node(POOL_BYTES, router)
        cluster.wait_ready()
        wait_until(lambda: router.metric("kvrouterd_router_nodes") == 2, "the nodes")
        idle_mib = private_mib(a)
        for size in (usual, 10 * usual):
            with ExitStack() as stack:
                run, times_ms = scenario(size, a, b, stack), []
                for _ in range(5):
                    started_s = time.perf_counter()
                    run()
                    times_ms.append(1000 * (time.perf_counter() - started_s))
                yield median(times_ms), private_mib(a) - idle_mib


def main() -> None:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    print("| what | sizes | ms | ratio | node's added MiB |\n| --- | --- | --- | --- | --- |")
    for scenario, usual in USUAL.items():
        (small_ms, small_mib), (large_ms, large_mib) = measure(scenario, usual)
        print(
            f"| {scenario.__name__} | {usual:,}, {10 * usual:,} | {small_ms:.0f}, {large_ms:.0f} "
            f"| {large_ms / small_ms:.1f} | {small_mib:.1f}, {large_mib:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
