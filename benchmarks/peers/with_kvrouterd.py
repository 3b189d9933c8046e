"""kvrouterd: an engine stores pages on node A; another loads them through node B over UCX/TCP."""

import hashlib
import os
import time
from importlib.metadata import version

from harness import LOOKUP_KEYS, Pool, main

from kvrouterd.cli.cluster import Cluster, wait_until
from kvrouterd_client import Client


def add_peer_arguments(parser):
    """None: kvrouterd is measured at its defaults."""


class Peer:
    def __init__(self, args):
        self.args, self.cluster, self.clients = args, Cluster(3 * args.pages * args.page_bytes), []
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        self.about = {"peer": "kvrouterd", "version": version("kvrouterd")}

    def register(self, node, pool):
        self.clients.append(Client(node.address))
        layers = list(pool.words.view("uint8"))
        return self.clients[-1].register(model="bench", page_tokens=16, layers=layers)

    def start(self):
        router = self.cluster.router()
        source, self.pool = Pool(self.args, seed=1), Pool(self.args, seed=2)
        source.fill()
        a, b = (self.cluster.node(source.nbytes * 3 // 2 + (64 << 20), router) for _ in "ab")
        self.cluster.wait_ready()
        self.hashes = [hashlib.sha256(b"%d" % page).digest() for page in range(self.args.pages)]
        writer, self.cache = self.register(a, source), self.register(b, self.pool)
        start = time.perf_counter()
        if writer.store(self.hashes, source.slots).result().pages != self.args.pages:
            raise RuntimeError("store failed")
        self.store_seconds = time.perf_counter() - start
        wait_until(lambda: self.cache.lookup(self.hashes).pages == len(self.hashes), "the router")
        self.pids = {"reader": os.getpid(), "router": router.process.pid,
                     "source": a.process.pid, "node": b.process.pid}  # fmt: skip

    def fetch(self):
        load = self.cache.load(self.hashes, self.pool.slots, timeout=20, keep=False)
        pages = load.result().pages
        return [page < pages for page in range(self.args.pages)]

    def lookup(self):
        return self.cache.lookup(self.hashes[:LOOKUP_KEYS]).pages

    def stop(self):
        try:
            for client in self.clients:
                client.close()
        finally:
            self.cluster.__exit__()


if __name__ == "__main__":
    main(Peer, add_peer_arguments)
