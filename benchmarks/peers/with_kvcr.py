"""KVCR: node A deposits pages, node B delivers them into its pool over UCX/TCP."""

import os
import time
from importlib.metadata import version

from harness import HOST, LOOKUP_KEYS, Pool, free_port, main, spawn


def add_peer_arguments(parser):
    parser.add_argument("--batch", type=int, default=0, help="pages per deliver(); 0 = about 16 MiB")
    parser.add_argument("--window", type=int, default=8, help="deliver() calls in flight")
    parser.add_argument("--poll-us", type=int, default=0, help="poll sleep; 0 = 50, or 1000 in bulk")
    parser.add_argument("--timeout-ms", type=int, default=20000, help="KVCR's default is 1000")
    parser.add_argument("--ucx-seg", default="256K", help="UCX TCP segment size; '' = UCX default")
    parser.add_argument("--guard-socket", help="take A's pool from this running kvcr_service")


class Keys:
    def encode(self, number):
        return number.to_bytes(8, "big")

    def decode(self, key):
        return int.from_bytes(key, "big")


def open_node(name, port, pool, args, store=None, guard_socket=None, on_event=None):
    """Return a KVCR instance with `pool` registered, and each page's references."""
    from kvcr import KVCR, KVCRBindings, config
    from kvcr.control_channels import ZmqPeerControlChannel
    from kvcr.types import MemoryRef, RegionDescriptor

    refused, tickets = [], iter(range(1, 1 << 62))

    def request_pin(keys):  # Pages are served from KVCR's pool only.
        refused.append((next(tickets), None))
        return refused[-1][0]

    def poll_pins():
        return [refused.pop() for _ in range(len(refused))]

    region = RegionDescriptor(
        addr=pool.addr, size=pool.seg_bytes, count=pool.pages * pool.segments, label="kv"
    )
    dram = None if store is None else config.LocalDramOptions([("kv", store.addr, store.nbytes)])
    node = KVCR(
        config.KVCRConfig(
            nixl_agent_name=name,
            pool_layouts=[("kv", pool.seg_bytes)],
            operation_timeout_ms=args.timeout_ms,
            abandon_timeout_ms=5 * args.timeout_ms,
            nixl_listen_port=free_port(),
        ),
        KVCRBindings(
            request_pin=request_pin,
            poll_pin_results=poll_pins,
            release_pin=lambda handle: True,
            framework_control=ZmqPeerControlChannel(HOST, port, HOST),
            key_adapter=Keys(),
            on_resilience_event=on_event,
        ),
        config.KVCRBackendConfigs(framework_regions=[region], local_dram=dram),
        config.KVCRGuardConfig(guard_socket, 0, "bench") if guard_socket else None,
    )
    blocks = {
        Keys().encode(page): [
            MemoryRef(end_point_name=name, label="kv", element_index=i) for i in pool.elements(page)
        ]
        for page in range(pool.pages)
    }
    return node, blocks


def run_source(conn, args, port, deposit=True):
    pool = Pool(args, seed=1)
    pool.fill()
    store = None if args.guard_socket else Pool(args, seed=0)
    node, blocks = open_node(f"a{os.getpid()}", port, pool, args, store, args.guard_socket)
    start = time.perf_counter()
    if deposit:
        node.deposit(blocks)
        while not (done := list(node.poll_completed())):
            time.sleep(0.0002)
        if not all(entry.success for entry in done[0][1].values()):
            raise RuntimeError("deposit failed")
    conn.send(time.perf_counter() - start)
    while not conn.poll(0.02):  # Stands in for the engine's step loop.
        node.poll_completed()


class Peer:
    def __init__(self, args):
        self.args, self.source, self.requests, self.events = args, None, 0, []
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        if args.ucx_seg:
            os.environ.update(UCX_TCP_TX_SEG_SIZE=args.ucx_seg, UCX_TCP_RX_SEG_SIZE=args.ucx_seg)
        self.about = {"peer": "kvcr", "version": version("kvcr"), "nixl": version("nixl")}

    def start(self):
        self.port = free_port()
        self.source, self.conn, self.store_seconds = spawn(run_source, self.args, self.port)
        self.pool = Pool(self.args, seed=2)
        self.node, self.blocks = open_node(
            "b", free_port(), self.pool, self.args,
            on_event=lambda event: self.events.append((time.monotonic(), event)),
        )  # fmt: skip
        self.keys = list(self.blocks)
        step = self.args.batch or max(1, (16 << 20) // self.args.page_bytes)
        self.args.poll_us = self.args.poll_us or (1000 if self.args.pages > step else 50)
        self.batches = [
            {key: self.blocks[key] for key in self.keys[i : i + step]} for i in range(0, len(self.keys), step)
        ]
        self.pids = {"reader": os.getpid(), "source": self.source.pid}

    def hint(self, pages):
        """Play the router: tell B that A holds the first `pages` pages."""
        self.requests += 1
        payload = {
            "source_control_endpoint": f"tcp://{HOST}:{self.port}",
            "block_hashes": list(range(pages)),
        }
        action = {"action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
        self.node.submit_hint({"protocol_version": "0.1", "actions": [action]}, str(self.requests))
        return str(self.requests)

    def fetch(self):
        request = self.hint(self.args.pages)
        waiting, running, ok = self.batches[::-1], set(), {}
        deadline = time.monotonic() + 6 * self.args.timeout_ms / 1e3 + 5
        while waiting or running:
            while waiting and len(running) < self.args.window:
                running.add(self.node.deliver(waiting.pop(), request))
            time.sleep(self.args.poll_us / 1e6)
            for handle, entries in self.node.poll_completed():
                running.discard(handle)
                ok.update((key, entry.success) for key, entry in entries.items())
            if time.monotonic() > deadline:
                raise TimeoutError("deliver never completed")
        self.node.discard_hint(request)
        return [ok[key] for key in self.keys]

    def lookup(self):
        """In-process check against a hint: KVCR has no remote lookup."""
        if not hasattr(self, "lookup_request"):
            self.lookup_request = self.hint(LOOKUP_KEYS)
        answers = self.node.query(self.keys[:LOOKUP_KEYS], self.lookup_request)
        return sum(tier is not None for _, tier in answers)

    def stop(self):
        try:
            if hasattr(self, "node"):
                self.node.close()
        finally:
            if self.source:
                self.source.kill()
                self.source.join()


if __name__ == "__main__":
    main(Peer, add_peer_arguments)
