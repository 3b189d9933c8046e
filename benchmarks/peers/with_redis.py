"""Redis or Valkey: the server is node A; node B reads every page into its pool."""

import os
import socket
import subprocess
import time
from importlib.metadata import version

import numpy as np
from harness import HOST, LOOKUP_KEYS, Pool, free_port, main, wait_port


def add_peer_arguments(parser):
    parser.add_argument("--server", default=os.environ.get("REDIS_SERVER", "redis-server"))
    parser.add_argument("--batch", type=int, default=0, help="pages per MGET; 0 = about 4 MiB")
    parser.add_argument(
        "--client", choices=["raw", "redis-py"], default="raw",
        help="raw: RESP read straight into the pool; redis-py: the stock client plus one copy",
    )  # fmt: skip


class Peer:
    def __init__(self, args):
        self.args, self.source = args, None

    def start(self):
        import redis

        args, self.port = self.args, free_port()
        self.source = subprocess.Popen(
            [args.server, "--bind", HOST, "--port", str(self.port), "--save", "",
             "--appendonly", "no", "--loglevel", "warning"]
        )  # fmt: skip
        wait_port(self.port)
        self.client = redis.Redis(HOST, self.port)
        self.about = {"peer": "redis", "version": self.client.info()["redis_version"],
                      "redis_py": version("redis")}  # fmt: skip
        self.keys = [b"%016x" % page for page in range(args.pages)]
        step = args.batch or max(1, (4 << 20) // args.page_bytes)
        self.batches = [range(i, min(i + step, args.pages)) for i in range(0, args.pages, step)]

        pool = Pool(args, seed=1)
        pool.fill()
        start = time.perf_counter()
        for batch in self.batches:
            self.client.mset({self.keys[p]: pool.words[:, pool.slots[p]].tobytes() for p in batch})
        self.store_seconds = time.perf_counter() - start

        self.pool = pool = Pool(args, seed=2)
        flat, size = memoryview(pool.words).cast("B"), pool.seg_bytes
        self.views = [[flat[i * size : (i + 1) * size] for i in pool.elements(p)] for p in range(args.pages)]
        self.socket = socket.create_connection((HOST, self.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.pids = {"reader": os.getpid(), "source": self.source.pid}

    def fetch(self):
        (self.fetch_raw if self.args.client == "raw" else self.fetch_redis_py)()
        return [True] * self.args.pages

    def fetch_redis_py(self):
        pool = self.pool
        for batch in self.batches:
            for page, value in zip(batch, self.client.mget([self.keys[p] for p in batch]), strict=False):
                words = np.frombuffer(value, np.uint64).reshape(pool.segments, -1)
                pool.words[:, pool.slots[page]] = words

    def fetch_raw(self):
        expected = b"$%d\r\n" % self.args.page_bytes
        header, crlf = bytearray(len(expected)), bytearray(2)

        def request(batch):
            self.socket.sendall(b"".join(b"*2\r\n$3\r\nGET\r\n$16\r\n%s\r\n" % self.keys[p] for p in batch))

        request(self.batches[0])
        for batch, following in zip(self.batches, [*self.batches[1:], ()], strict=False):
            if following:
                request(following)
            for page in batch:
                views = [header, *self.views[page], crlf]
                for i in range(0, len(views), 1024):  # IOV_MAX
                    part = views[i : i + 1024]
                    if self.socket.recvmsg_into(part, 0, socket.MSG_WAITALL)[0] != sum(map(len, part)):
                        raise ConnectionError("short read")
                if header != expected:
                    raise RuntimeError(f"unexpected reply {header!r}")

    def lookup(self):
        """One EXISTS: a count of hits, not a per-key answer."""
        return self.client.exists(*self.keys[:LOOKUP_KEYS])

    def stop(self):
        if self.source:
            self.source.kill()
            self.source.wait()


if __name__ == "__main__":
    main(Peer, add_peer_arguments)
