"""The disk pool, warm restart, a node's own memory, and GPU pools. Run it on a quiet machine."""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from support import MIB, W2, Engine, medians, new_hashes, nodes, run, seconds

from kvrouterd.cli.cluster import wait_until


def disk():
    """Each read starts with the file out of the page cache. TMPDIR chooses the file system."""
    with (
        tempfile.TemporaryDirectory() as folder,
        nodes(256 * MIB, ("--disk-pool", f"{folder}=4GiB")) as (node,),
    ):
        writer, reader = Engine(node, *W2), Engine(node, *W2, seed=1)
        hashes = new_hashes(W2[1])
        for part in np.array_split(np.arange(W2[1]), 8):
            writer.cache.store([hashes[page] for page in part], writer.slots[part], 60).result()
        for _ in range(8):
            writer.cache.store(new_hashes(32), range(32), 60).result()
        wait_until(lambda: not node.metric("kvrouterd_claimed_pages"), "the writes")
        descriptor, buffer = os.open(Path(folder, "disk.pool"), os.O_RDONLY), bytearray(4 * MIB)

        def uncache():
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

        def plain():
            uncache()
            return seconds(
                lambda: [
                    os.preadv(descriptor, [buffer], at) for at in range(0, writer.kv.nbytes, len(buffer))
                ]
            )

        def load():
            uncache()
            return reader.timed_load(writer, hashes)[1]

        plain_s, load_s = medians(plain, load, repeats=5)
        assert node.metric("kvrouterd_disk_read_bytes_total") == 6 * writer.kv.nbytes
        os.close(descriptor), writer.client.close(), reader.client.close()
    rates = (writer.kv.nbytes / each / 1e9 for each in (load_s, plain_s))
    print("disk: {:.2f} GB/s loaded, {:.2f} GB/s read plainly".format(*rates), f"({plain_s / load_s:.0%})")


def fill(node, pages, page_bytes):
    engine = Engine(node, 1, 1000, page_bytes)
    for _ in range(pages // 1000):
        engine.publish()
    engine.client.close()


def restart():
    with nodes(100_000 * 16384, ()) as (node,):
        for pages in (0, 100_000):
            fill(node, pages, 16384)
            node.process.kill(), node.process.wait()
            ready_s = seconds(lambda: (node.start(), node.wait_ready()))
            assert node.metric("kvrouterd_pool_pages") == pages
            print(
                f"restart: ready in {ready_s:.2f} s with {pages:,} pages of 16 KiB",
                *re.findall("recovered.*", node.log),
            )


def memory():
    with nodes(1_000_000 * 256, ()) as (node,):
        for pages in (0, 1_000_000):
            fill(node, pages, 256)
            status = Path(f"/proc/{node.process.pid}/status").read_text()
            own_kib = sum(int(re.search(rf"Rss{kind}:\s+(\d+)", status)[1]) for kind in ("Anon", "File"))
            print(f"memory: {own_kib * 1024 / 1e6:.0f} MB beside the pool with {pages:,} pages")


def gpu():
    import torch

    from kvrouterd_client import Client

    if not torch.cuda.is_available():
        print("gpu: there is no GPU")
        return
    layers, pages, page_bytes = W2
    kv = torch.randint(0, 1 << 62, (2, layers, 2, pages, page_bytes // layers // 16), device="cuda:0")
    for name, flags in (("host pools", ()), ("GPU pools", ("--gpu-pool", "cuda:0=2GiB"))):
        with nodes(1024 * MIB, flags, flags) as (a, b), Client(a.address) as near, Client(b.address) as far:
            writer, local, remote = (
                client.register(model="bench", page_tokens=1, layers=[tuple(layer) for layer in kv[side]])
                for client, side in ((near, 0), (near, 1), (far, 1))
            )
            pools = [client._connection.latest_session.pools for client in (near, far)]
            wait_until(lambda pools=pools: not any(each.is_pinning for each in pools), "pinning")
            hashes = new_hashes(pages)
            store_s = seconds(
                lambda cache=writer, hashes=hashes: cache.store(hashes, range(pages), 60).result()
            )
            wait_until(lambda cache=remote, hashes=hashes: cache.lookup(hashes).pages == pages, "the router")

            def load(cache, hashes=hashes):
                kv[1].zero_()
                elapsed_s = seconds(lambda: cache.load(hashes, range(pages), 60, keep=False).result())
                assert torch.equal(kv[0], kv[1])
                return elapsed_s

            times = store_s, *medians(partial(load, local), partial(load, remote))
        rates = (pages * page_bytes / each / 1e9 for each in times)
        print("gpu, {}: store {:.1f}, local load {:.1f}, remote load {:.1f} GB/s".format(name, *rates))


if __name__ == "__main__":
    run([disk, restart, memory, gpu], sys.argv[1:])
