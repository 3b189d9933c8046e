"""A load from the object store, beside what the S3 library alone reads from the same server.

usage: PATH=$PATH:.tools/seaweedfs/bin python -m benchmarks.object_store
"""

import asyncio
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.support import MIB, W2, Engine, medians, nodes, seconds
from kvrouterd.cli.cluster import wait_until
from tests.objects.s3 import BUCKET, S3Server

READS_AT_ONCE = (1, 4, 16)


def read_all(store, at_once):
    """Whole objects into memory, with no check and no copy."""
    names = [each["path"] for each in store.list().collect()]

    async def work(waiting):
        for name in waiting:
            await (await store.get_async(name)).bytes_async()

    async def run():
        waiting = iter(names)
        await asyncio.gather(*(work(waiting) for _ in range(at_once)))

    return seconds(lambda: asyncio.run(run()))


def compare(server, name, fill):
    flags = f"--object-store=s3://{BUCKET}/{name}", "--object-store-rate=1GiB"
    with nodes(1024 * MIB, flags) as (node,):
        writer = Engine(node, *W2)
        fill(writer.kv)
        writer.cache.pin(hashes := writer.publish(), 600).result()
        wait_until(lambda: node.metric("kvrouterd_object_store_pages") == len(hashes), "the writes", 300)
        writer.client.close()
    store = server.store(name)
    stored_bytes = sum(each["size"] for each in store.list().collect())
    with nodes(1024 * MIB, flags) as (node,):
        reader = Engine(node, *W2, seed=1)
        reader.wait_for(hashes)
        alone = [partial(read_all, store, at_once) for at_once in READS_AT_ONCE]
        load_s, *alone_s = medians(lambda: reader.timed_load(writer, hashes)[1], *alone)
        reader.client.close()
    print(
        f"{name}: compressed {writer.kv.nbytes / stored_bytes:.2f} times; the library alone reads "
        f"{stored_bytes / min(alone_s) / 1e9:.2f} GB/s; "
        f"a load delivers {writer.kv.nbytes / load_s / 1e9:.2f} GB/s of pages, "
        f"and takes its objects at {min(alone_s) / load_s:.0%} of the library's speed"
    )


def fill_with_floats(kv):
    for layer in kv.view(np.uint16):
        layer[:] = np.random.default_rng().standard_normal(layer.shape, np.float32).view(np.uint32) >> 16


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = S3Server(Path(folder))
        os.environ.update(server.variables)
        try:
            compare(server, "noise", lambda kv: None)
            compare(server, "bfloat16", fill_with_floats)
        finally:
            server.kill()
