"""The load pipeline under other conditions than one reader on fresh pools. Run it on a quiet machine."""

import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from support import MIB, W2, W3, Engine, medians, new_hashes, nodes, numpy_path, run, seconds
from xxhash import xxh3_64_intdigest

from kvrouterd.cli import cluster

SHAPES = {"W2": W2, "W3": W3}


def total_s(reader, writer, hashes):
    return reader.timed_load(writer, hashes)[1]


def close(*engines):
    for engine in engines:
        engine.client.close()


def local():
    for name, shape in SHAPES.items():
        with nodes(512 * MIB, ()) as (node,):
            writer, reader = Engine(node, *shape), Engine(node, *shape, seed=1)
            hashes, pages = writer.publish(), np.moveaxis(writer.kv, 2, 0).copy()

            def bare(reader=reader, pages=pages):
                reader.kv.fill(0)
                started_s = time.perf_counter()
                for page, slot in zip(pages, reader.slots.tolist(), strict=True):
                    xxh3_64_intdigest(page)
                    reader.kv[:, :, slot] = page
                return time.perf_counter() - started_s

            bare_s, ours_s = medians(bare, partial(total_s, reader, writer, hashes))
            print(
                f"local {name}: {pages.nbytes / ours_s / 1e9:.2f} GB/s, {bare_s / ours_s:.0%} of a bare loop"
            )
            close(writer, reader)


def churn():
    """Both pools turn over 20 times, with prompts of mixed lengths and page sizes, whose heads are reused."""
    random, pool_bytes = np.random.default_rng(0), 1024 * MIB
    with nodes(pool_bytes, (), (), (), ()) as (*fresh, worn_a, worn_b):
        for node in (worn_a, worn_b):
            engines, stored, stored_bytes = (
                [Engine(node, W2[0], 16, W2[2]), Engine(node, 1, 256, W3[2])],
                [],
                0,
            )
            while stored_bytes < 20 * pool_bytes:
                engine = engines[random.integers(2)]
                stored.append((engine, new_hashes(pages := int(random.integers(1, len(engine.slots))))))
                stored_bytes += pages * engine.kv.nbytes // len(engine.slots)
                engine.cache.store(stored[-1][1], range(pages)).result()
                engine, hashes = stored[-random.integers(1, min(len(stored), 80) + 1)]
                pages = random.integers(len(hashes) + 1)
                engine.cache.store(hashes[:pages], range(pages)).result()
            close(*engines)
        for name, shape in SHAPES.items():
            loads, engines = [], []
            for a, b in (fresh, (worn_a, worn_b)):
                engines += (writer := Engine(a, *shape), reader := Engine(b, *shape, seed=1))
                reader.wait_for(hashes := writer.publish())
                loads.append(partial(total_s, reader, writer, hashes))
            fresh_s, worn_s = medians(*loads)
            print(f"churn {name}: {fresh_s / worn_s:.0%} of the speed on fresh pools")
            close(*engines)


def load_on_cue(address, hashes, cue):
    engine = Engine(SimpleNamespace(address=address), W2[0], len(hashes), W2[2])
    while cue.recv():
        cue.send(engine.cache.load(hashes, engine.slots, 60, keep=False).result().pages)
    close(engine)
    cue.send(0)


def start_readers(node, prompts):
    context, cues = multiprocessing.get_context("spawn"), []
    for hashes in prompts:
        ours, theirs = context.Pipe()
        context.Process(target=load_on_cue, args=(node.address, hashes, theirs), daemon=True).start()
        cues.append(ours)
    return cues


def clients():
    """Eight processes load different prompts at once. Then small loads run beside a bulk one."""
    with nodes(1024 * MIB, (), ()) as (a, b):
        writer, small_writer, small = Engine(a, *W2), Engine(a, 1, 1, W3[2]), Engine(b, 1, 1, W3[2])
        hashes = writer.publish()
        small.wait_for(page := small_writer.publish())
        one, eight = (
            start_readers(b, [hashes]),
            start_readers(b, [hashes[first : first + 32] for first in range(0, 256, 32)]),
        )

        def together(cues):
            for cue in cues:
                cue.send(True)
            assert sum(cue.recv() for cue in cues) == len(hashes)

        one_s, eight_s = medians(*(partial(seconds, partial(together, cues)) for cues in (one, eight)))
        print(f"clients: eight have {one_s / eight_s:.0%} of one's throughput")
        big = small.client.register(model="bench", page_tokens=1, layers=[tuple(each) for each in writer.kv])

        def in_another_client():
            one[0].send(True)
            return lambda: one[0].poll() and one[0].recv()

        def in_the_same_client():
            return big.load(hashes, writer.slots, 60, keep=False).done

        for start_bulk in (in_another_client, in_the_same_client):
            latencies = []
            while len(latencies) < 2000:
                is_done = start_bulk()
                while not is_done():
                    latencies.append(1000 * total_s(small, small_writer, page))
            p50, p99 = np.percentile(latencies, [50, 99])
            where = start_bulk.__name__.replace("_", " ")
            print(f"beside a bulk load {where}: one page takes {p50:.1f} ms at p50, {p99:.1f} at p99")
        for cue in (*one, *eight):
            cue.send(False)
            cue.recv()
        close(writer, small_writer, small)


def readers():
    """An owner's own engine loads one page after another, while six other nodes read from it."""
    for transport in ("ucx", "tcp"):
        with nodes(256 * MIB, *[(f"--transport={transport}", "--tcp-port=0")] * 7) as (owner, *others):
            writer, small = Engine(owner, W2[0], 128, W2[2]), Engine(owner, 1, 1, W3[2])
            hashes, page = writer.publish(), small.publish()
            cues = [start_readers(node, [hashes])[0] for node in others]
            latencies, pages = [], 0
            for _ in range(8):
                for cue in cues:
                    cue.send(True)
                while not all(cue.poll() for cue in cues):
                    latencies.append(1000 * seconds(lambda: small.cache.load(page, [0]).result()))  # noqa: B023
                    time.sleep(0.005)
                pages += sum(cue.recv() for cue in cues)
            p50, p99 = np.percentile(latencies, [50, 99])
            print(
                f"readers {transport}: a local page takes {p50:.1f} ms at p50, {p99:.1f} at p99; "
                f"they got {pages / (8 * len(cues) * len(hashes)):.0%} of their pages"
            )
            for cue in cues:
                cue.send(False)
                cue.recv()
            close(writer, small)


def small():
    """The engine waits for each result, or runs Python until it is done."""

    def running_python(start):
        transfer = start()
        while not transfer.done():
            sum(range(100))

    with nodes(64 * MIB, (), ()) as (a, b):
        writer, reader = Engine(a, 1, 256, W3[2]), Engine(b, 1, 256, W3[2])
        reader.wait_for(hashes := writer.publish())
        for name, start in {
            "one local page": partial(writer.cache.load, hashes[:1], [0]),
            "one remote page": partial(reader.cache.load, hashes[:1], [0], keep=False),
            "lookup of 256 pages": partial(reader.cache.start_lookup, hashes),
        }.items():
            ways = (lambda start=start: start().result(), partial(running_python, start))
            idle_s, busy_s = (medians(partial(seconds, way), repeats=300)[0] for way in ways)
            print(
                f"small: {name} takes {1e3 * idle_s:.2f} ms, or {1e3 * busy_s:.1f} beside a busy main thread"
            )
        close(writer, reader)


def submit():
    with nodes(64 * MIB, ()) as (node,):
        engine = Engine(node, 28, 512, 28 * 64)
        hashes, slots, times = engine.publish(), engine.slots.tolist(), []
        for _ in range(500):
            started_s, load = time.thread_time(), engine.cache.load(hashes, slots)
            times.append(time.thread_time() - started_s)
            assert load.result().pages == 512
        print(f"submit: 512 pages cost the caller's thread {1e6 * np.median(times):.0f} microseconds")
        close(engine)


def scaling():
    with nodes(1024 * MIB, (), ()) as (a, b):
        writer, reader = Engine(a, 1, 40_000, 16384), Engine(b, 1, 40_000, 16384, seed=1)
        reader.wait_for(hashes := writer.publish())
        few_s, many_s = medians(
            *(partial(total_s, reader, writer, hashes[:pages]) for pages in (4000, 40_000)), repeats=5
        )
        print(f"scaling: 40,000 pages take {many_s / few_s:.1f} times as long as 4,000")
        close(writer, reader)


def ceiling():
    start = cluster.start_child
    path = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])}
    with (
        mock.patch.object(cluster, "start_child", lambda _, *rest, **more: start("wireless", *rest, **more)),
        mock.patch.dict(os.environ, path),
        nodes(2048 * MIB, (), (), ("--no-checksums",)) as (a, b, unchecked),
    ):
        for name, shape in SHAPES.items():
            writer, reader, other = (Engine(node, *shape) for node in (a, b, unchecked))
            with numpy_path():
                slow = Engine(b, *shape)
            writer.kv.fill(0)
            reader.wait_for(hashes := writer.publish())
            direct = [
                engine.client.allocate(
                    model="bench", page_tokens=1, layers=[tuple(layer) for layer in writer.kv]
                )
                for engine in (reader, other)
            ]

            def load(cache, hashes=hashes):
                assert cache.load(hashes, range(len(hashes)), keep=False).result().pages == len(hashes)

            caches = (reader.cache, slow.cache, *direct)
            times = medians(*(partial(seconds, partial(load, cache)) for cache in caches))
            native, numpy, checked, bare = (writer.kv.nbytes / each / 1e9 for each in times)
            print(
                f"ceiling {name}: {native:.1f} GB/s, {native / numpy:.2f} times numpy's {numpy:.1f}; "
                f"{checked:.1f} direct, {bare:.0f} direct without checksums"
            )
            close(writer, reader, other, slow)


if __name__ == "__main__":
    run([local, churn, clients, readers, small, submit, scaling, ceiling], sys.argv[1:])
