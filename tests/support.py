"""Helpers that several test modules use."""

import asyncio
import os
import queue
import signal
import socket
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
from click.testing import CliRunner

from kvrouterd.cli.cluster import free_address, wait_until
from kvrouterd.cli.main import cli
from kvrouterd.transport.ucx import Transport
from kvrouterd_client import page_hashes
from kvrouterd_client._protocol.generated import (
    engine_pb2,
    engine_pb2_grpc,
    router_pb2,
    router_pb2_grpc,
    status_pb2,
    status_pb2_grpc,
)
from kvrouterd_client._protocol.pool_file import HEADER_BYTES
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, PROTOCOL_VERSION

MIB = 1 << 20
PAGE_BYTES = 64 << 10
# What the links of default nodes report.
TRANSPORT = "tcp" if os.environ.get("KVROUTERD_TRANSPORT") == "tcp" else "tcp/lo"


def eventually(condition, timeout_s=20):
    wait_until(condition, f"the condition on line {condition.__code__.co_firstlineno}", timeout_s)


def free_ports(count):
    """The first of so many in a row, as data-parallel ranks take them."""
    for _ in range(100):
        first = int(free_address().rpartition(":")[2])
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise OSError(f"no {count} ports in a row are free")


def new_hashes(pages):
    return page_hashes(range(pages), 1, salt=uuid.uuid4().bytes)


def random_bytes(*shape):
    return np.frombuffer(bytearray(np.random.default_rng().bytes(int(np.prod(shape)))), np.uint8).reshape(
        shape
    )


def summary(transfer):
    result = transfer.result() if hasattr(transfer, "result") else transfer
    return result.pages, result.status


class Engine:
    """Four layers of random bytes. Unless told otherwise, page i is in slot i."""

    def __init__(self, client, slots, page_bytes=PAGE_BYTES, model="test", **options):
        self.kv = random_bytes(4, slots, page_bytes // 4)
        self.cache = client.register(model=model, page_tokens=16, layers=list(self.kv), **options)

    def store(self, hashes, first=0, **options):
        return self.cache.store(hashes[first:], range(first, len(hashes)), **options)

    def publish(self, pages):
        hashes = new_hashes(pages)
        assert summary(self.store(hashes)) == (pages, "ok")
        return hashes

    def load(self, hashes, **options):
        return self.cache.load(hashes, range(len(hashes)), **options)

    def wait_for(self, hashes):
        eventually(lambda: self.cache.lookup(hashes).pages == len(hashes))

    def has_pages_of(self, other, pages):
        return np.array_equal(self.kv[:, :pages], other.kv[:, :pages])


def generate(model, prompt, past, tokens=12):
    mask = prompt.new_ones(prompt.shape)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    return model.generate(prompt, attention_mask=mask, cache=past, **options)[0, -tokens:].tolist()


def moved(node, op):
    return node.metric("kvrouterd_transfer_bytes_total", op=op)


def engines_of(node):
    with grpc.insecure_channel(node.listen) as channel:
        stub = status_pb2_grpc.StatusServiceStub(channel)
        return stub.ListEngines(status_pb2.ListEnginesRequest(), timeout=20)


def claimed(node):
    return node.metric("kvrouterd_claimed_pages")


@contextmanager
def frozen(process):
    def is_stopped():
        tasks = Path(f"/proc/{process.pid}/task").glob("*/stat")
        return all(task.read_text().rpartition(") ")[2][0] == "T" for task in tasks)

    os.kill(process.pid, signal.SIGSTOP)
    try:
        eventually(is_stopped)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()


def flip_bit(node, marker):
    """Damages the pool where it holds `marker`."""
    with open(node.folder / "host.pool", "r+b") as pool:
        pool.seek(pool.read().index(marker.tobytes(), HEADER_BYTES))
        pool.write(bytes([marker[0] ^ 1]))


def with_transport(scenario):
    async def run():
        transport = Transport(loopback_only=True)
        try:
            await asyncio.wait_for(scenario(transport), 20)
        finally:
            transport.close()

    asyncio.run(run())


class Stream:
    """One raw gRPC stream, for saying what the client never would."""

    def __init__(self, target, stub, method, *options):
        self._channel = grpc.insecure_channel(target, options=[*GRPC_OPTIONS, *options])
        self._requests = queue.SimpleQueue()
        self._call = getattr(stub(self._channel), method)(iter(self._requests.get, None), timeout=60)
        self.send = self._requests.put

    def receive(self):
        return next(self._call)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._requests.put(None)
        self._channel.close()


def inventory_stream(router):
    return Stream(router.listen, router_pb2_grpc.RouterServiceStub, "Inventory")


def hello(incarnation, address):
    node = router_pb2.Node(incarnation=incarnation, address=address)
    return router_pb2.InventoryRequest(node=node, protocol_version=PROTOCOL_VERSION)


class RawSession(Stream):
    def __init__(self, node, *options):
        super().__init__(node.address, engine_pb2_grpc.EngineServiceStub, "Session", *options)
        self._events = []
        self.welcome = self.ask(0, hello=engine_pb2.Hello(protocol_version=PROTOCOL_VERSION)).welcome

    def tell(self, operation, **command):
        self.send(engine_pb2.SessionRequest(commands=[engine_pb2.Command(id=operation, **command)]))

    def ask(self, operation, **command):
        self.tell(operation, **command)
        return self.event(operation)

    def event(self, operation):
        while not any(event.id == operation for event in self._events):
            self._events += self.receive().events
        return self._events.pop([event.id for event in self._events].index(operation))


def restart(daemon, *flags, signal_number=signal.SIGKILL):
    """Later flags override the daemon's own, for this run."""
    daemon.process.send_signal(signal_number)
    daemon.process.wait()
    daemon.start(*flags)
    daemon.wait_ready()


def pool_pages(node, tier):
    return node.metric("kvrouterd_pool_pages", tier=tier)


def command(*arguments, stdin=None):
    return CliRunner().invoke(cli, list(map(str, arguments)), input=stdin)
