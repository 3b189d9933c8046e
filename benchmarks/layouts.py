"""Layer-wise against plain loads, and spans across gaps against packing. Run it on a quiet machine."""

import sys

from support import MIB, W1, W2, W3, Engine, medians, new_hashes, nodes, run


def layerwise():
    for name, shape in (("32 layers, 512 MiB", (32, 256, 2 * MIB)), ("W1", W1), ("W2", W2)):
        compare_orders(name, shape)


def compare_orders(name, shape):
    with nodes(shape[1] * shape[2] + 64 * MIB, (), ()) as (a, b):
        writer, reader = Engine(a, *shape), Engine(b, *shape, seed=1)
        reader.wait_for(hashes := writer.publish())
        (_, plain_s), (first_s, total_s) = medians(
            lambda: reader.timed_load(writer, hashes),
            lambda: reader.timed_load(writer, hashes, True),
            repeats=9,
        )
        writer.client.close(), reader.client.close()
    print(
        f"{name}: plain {1000 * plain_s:.0f} ms, layer-wise {1000 * total_s:.0f} ms",
        f"({total_s / plain_s - 1:+.0%}), layer 0 at {first_s / total_s:.0%}",
    )


def spans():
    for name, gap_after in (
        ("fresh pool", 0),
        ("a gap after every 8 pages", 8),
        ("a gap after every page", 1),
    ):
        compare_spans(name, gap_after)


def compare_spans(name, gap_after):
    """With `gap_after`, a page of another prompt lies after each so many pages in the owner's pool."""
    _, pages, page_bytes = W3
    with nodes(2 * pages * page_bytes + 64 * MIB, (), (), ("--span-gaps",)) as started:
        writer, off, on = engines = [Engine(node, *W3, seed) for seed, node in enumerate(started)]
        hashes = new_hashes(pages)
        for start in range(0, pages, gap_after or pages):
            part = slice(start, start + (gap_after or pages))
            writer.cache.store(hashes[part], writer.slots[part], 60).result()
            writer.cache.store(new_hashes(int(gap_after > 0)), [0] * (gap_after > 0)).result()
        off.wait_for(hashes)
        times = medians(lambda: off.timed_load(writer, hashes)[1], lambda: on.timed_load(writer, hashes)[1])
        for engine in engines:
            engine.client.close()
    off_rate, on_rate = (pages * page_bytes / total_s / 1e9 for total_s in times)
    print(f"{name}: {off_rate:.2f} GB/s without --span-gaps, {on_rate:.2f} GB/s with it")


if __name__ == "__main__":
    run([layerwise, spans], sys.argv[1:])
