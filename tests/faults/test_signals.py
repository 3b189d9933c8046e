"""The socket beside the pool, used as the client never would."""

import socket
from contextlib import contextmanager, suppress
from random import Random

import grpc
import pytest

from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, engine_pb2_grpc
from kvrouterd_client._protocol.signals import MAX_SIGNAL_BYTES, frame
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION, join_hashes
from tests.faults.test_fuzz import ROUNDS, SHELF, random_message, stocked  # noqa: F401
from tests.support import Engine, Stream, eventually, frozen, new_hashes, summary

STARTING = ("lookup", "load", "store")


@contextmanager
def session(node):
    """A stream with shelf 1 registered, its signal socket, and a reader of that socket's events."""

    def events():
        while length := answers.read(4):
            yield from engine_pb2.SessionResponse.FromString(
                answers.read(int.from_bytes(length, "little"))
            ).events

    with (
        Stream(node.address, engine_pb2_grpc.EngineServiceStub, "Session") as stream,
        socket.socket(socket.AF_UNIX) as line,
        line.makefile("rb") as answers,
    ):
        stream.send(engine_pb2.SessionRequest(commands=[{"hello": {"protocol_version": PROTOCOL_VERSION}}]))
        welcome = stream.receive().events[0].welcome
        line.settimeout(20)
        line.connect(welcome.signal_path)
        line.sendall(welcome.signal_key)
        assert answers.read(1) == b"\1"
        stream.send(engine_pb2.SessionRequest(commands=[{"id": 1, "register": SHELF}]))
        received = events()
        assert next(received).id == 1
        yield stream, line, received


def lookup(operation, pages=1):
    request = {"shelves": [1], "hashes": join_hashes(new_hashes(pages)), "timeout_ms": 5000}
    return frame(engine_pb2.SessionRequest(commands=[{"id": operation, "lookup": request}]))


@pytest.mark.usefixtures("stocked")
def test_any_signals_cut_anywhere_are_answered(fleet):
    random, seen = Random(0), set()
    for number in range(ROUNDS):
        data = b""
        for operation in range(2, 60):
            command = random_message(random, engine_pb2.Command.DESCRIPTOR)
            if (kind := command.WhichOneof("kind")) in (*STARTING, "release", "seal", "finish"):
                command.id = operation if kind in STARTING else random.randint(2, operation)
                data += frame(engine_pb2.SessionRequest(commands=[command]))
        with session((fleet.a, fleet.b)[number % 2]) as (_, line, events):
            cut = random.randint(0, len(data))
            line.sendall(data[:cut])
            line.sendall(data[cut:] + lookup(99))
            while (event := next(events)).id != 99:
                seen.add(event.WhichOneof("kind"))
    assert {"coverage", "chunk", "reserved", "end"} <= seen


@pytest.mark.parametrize(
    "data",
    [
        b"\3\0\0\0\xff\xff\xff",
        MAX_SIGNAL_BYTES.to_bytes(4, "little"),
    ],
    ids=["malformed", "too long"],
)
def test_a_bad_signal_ends_its_session(fleet, data):
    with session(fleet.a) as (stream, line, events):
        line.sendall(data)
        assert not list(events)
        with pytest.raises((StopIteration, grpc.RpcError)):
            stream.receive()


def test_the_socket_takes_any_command_of_the_stream(fleet):
    with session(fleet.a) as (_, line, events):
        commands = [
            {"id": 2, "register": SHELF},
            {"id": 3, "allocate": {"shelf": 2, "slots": 1}},
            {"id": 4, "hello": {}},
        ]
        line.sendall(frame(engine_pb2.SessionRequest(commands=commands)))
        registered, allocated, refused = (next(events) for _ in commands)
    assert registered.end.status == common_pb2.STATUS_OK and allocated.HasField("allocated")
    assert refused.end.status == common_pb2.STATUS_INVALID


def test_a_client_that_reads_nothing_is_held_back_and_loses_no_answer(connect, fleet):
    other, sent = Engine(connect(fleet.a), 4), 0
    with session(fleet.a) as (_, line, events):
        line.settimeout(1)
        with suppress(TimeoutError):
            while sent < 50_000:
                line.sendall(
                    frame(engine_pb2.SessionRequest(commands=[{"id": 2 + sent, "load": {"shelf": 7}}]))
                )
                sent += 1
        assert sent < 50_000
        assert summary(other.load(other.publish(4))) == (4, "ok")
        line.settimeout(20)
        assert [next(events).id for _ in range(sent)] == list(range(2, 2 + sent))


def test_requests_that_overflow_the_socket_take_the_stream(connect, fleet):
    engine = Engine(connect(fleet.a), 64)
    hashes = engine.publish(64)
    with frozen(fleet.a.process):
        loads = [engine.load(hashes[:1], timeout=30) for _ in range(600)]
        lookups = [engine.cache.start_lookup(hashes, timeout=30) for _ in range(10)]
        for load in loads[::2]:
            load.cancel()
    assert {summary(each) for each in loads[1::2]} == {(1, "ok")}
    assert {summary(each) for each in lookups} == {(64, "ok")}
    eventually(lambda: not fleet.a.metric("kvrouterd_claimed_pages"), 5)


def test_signals_come_before_a_later_command_of_the_stream(fleet):
    with session(fleet.a) as (stream, line, events):
        # More than the node reads at once, where the kernel allows it.
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        lookups = line.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4 // 16_384
        with frozen(fleet.a.process):
            line.sendall(b"".join(lookup(10 + each, 500) for each in range(lookups)))
            line.sendall(frame(engine_pb2.SessionRequest(commands=[{"id": 2, "load": {"shelf": 7}}])))
            stream.send(engine_pb2.SessionRequest(commands=[{"id": 3, "load": {"shelf": 7}}]))
        assert next(event.id for event in events if event.id < 10) == 2


@pytest.mark.parametrize("kind", ["too long for the socket", "direct"])
def test_a_cancel_never_overtakes_a_load_on_the_stream(connect, fleet, kind):
    client, pages = connect(fleet.a), 2000 if kind != "direct" else 4
    writer = Engine(client, pages, page_bytes=64)
    cache, hashes = writer.cache, writer.publish(pages)
    if kind == "direct":
        cache = client.allocate(model="test", page_tokens=16, layers=list(writer.kv))
        assert summary(cache.load(hashes, range(pages))) == (pages, "ok")
    signals, sent = client._connection.session()._signals, []
    signals.send = lambda request, send=signals.send: send(request) and not sent.append(request)
    with frozen(fleet.a.process):
        cache.load(hashes, range(pages), timeout=600).cancel()
    assert not sent
    assert writer.cache.lookup(hashes).pages == pages
    eventually(lambda: not fleet.a.metric("kvrouterd_claimed_pages"))


def test_a_finish_never_overtakes_a_seal_that_was_too_long_for_the_socket(connect, fleet, monkeypatch):
    monkeypatch.setattr("kvrouterd_client._operations.store._SLICE_BYTES", 1500 * 64)
    engine = Engine(connect(fleet.a), 1501, page_bytes=64)
    for _ in range(5):
        assert summary(engine.store(new_hashes(1501))) == (1501, "ok")
