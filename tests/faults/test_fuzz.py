"""Seeded random input for every call, parser and reader. The `fleet` fixture checks for tracebacks and leaks.

No generated text is an address, so no daemon can be made to dial one.
"""

import asyncio
import json
import os
import shutil
import tarfile
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import asdict
from random import Random
from types import SimpleNamespace

import grpc
import msgpack
import numpy as np
import pytest
import zmq.asyncio
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.errors import StartupError
from kvrouterd.node.peers import protocol
from kvrouterd.node.routing.engine_cache import EngineCache
from kvrouterd.node.routing.engine_events import EventStream
from kvrouterd.node.routing.journal import Journals
from kvrouterd.pools.pools import open_pools
from kvrouterd.transport.interface import frame, unframe
from kvrouterd_client._operations.handoff_record import Record
from kvrouterd_client._protocol.generated import (
    control_pb2,
    engine_pb2,
    peer_pb2,
    peer_pb2_grpc,
    proof_pb2,
    router_pb2,
    status_pb2,
)
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, POOL_SHIFT, PROTOCOL_VERSION, join_hashes
from tests.support import MIB, Engine, hello, summary, with_transport
from tests.tiers.test_restart import FIXTURE

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))
HASHES = [bytes([number] * 8) for number in range(1, 7)]
SHELF = engine_pb2.Register(identity={"model": "fuzz"}, shard={"count": 1}, band_bytes=[64, 64])
SPEC = ShelfSpec.from_message(SHELF)
TEXTS = ["", "fuzz", "model", "{", '{"actions": []}', "\n\0%s", "é" * 300]
BLOBS = [
    b"",
    b"odd",
    bytes(8),
    bytes(16),
    bytes(128),
    b"\xff" * 8,
    b"\1" + bytes(7),
    HASHES[0],
    SPEC.id,
    SPEC.namespace,
]
REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED}
METHODS = {
    f"{service.name}/{method.name}": method
    for module in (control_pb2, engine_pb2, peer_pb2, proof_pb2, router_pb2, status_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def random_message(random, descriptor):
    """Of any type. Most of it is plausible, so that it gets past the first check."""
    if descriptor.name == "Register" and random.random() < 0.7:
        return SHELF
    if descriptor.name == "PageHashes" and random.random() < 0.9:
        return join_hashes(random.sample(HASHES, random.randrange(4)))
    message = GetMessageClass(descriptor)()
    chosen = [random.choice(group.fields) for group in descriptor.oneofs]
    fields = [field for field in descriptor.fields if not field.containing_oneof] + chosen
    values = {
        field.name: random_field(random, field) for field in fields if random.random() < chance_of(field)
    }
    message = type(message)(**values)
    if descriptor.name == "Pull" and random.random() < 0.8:
        message.shelf_id, message.message_pages[:] = SPEC.id, [1] * (len(message.hashes.joined) // 8)
        del message.spare_pages[:]
    return message


def chance_of(field):
    if field.name in ("pool", "slots", "resume", "hold", "band", "first_pages", "settlements", "suspects"):
        return 0.3
    return 0.9


def random_field(random, field):
    def one():
        if field.message_type:
            return random_message(random, field.message_type)
        if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            return random.choice(TEXTS if field.type == FieldDescriptor.TYPE_STRING else BLOBS)
        if field.type == FieldDescriptor.TYPE_DOUBLE:
            return random.choice([0, 1, 1, 1, -1, float("nan"), float("inf")])
        if field.type == FieldDescriptor.TYPE_BOOL:
            return random.random() < 0.5
        if field.name.endswith("_ms"):  # Short, or else past the limit.
            return random.choice([0, 1, 20, 20, 20, 2**32 - 1])
        bits = {FieldDescriptor.CPPTYPE_UINT64: 64, FieldDescriptor.CPPTYPE_UINT32: 32}.get(
            field.cpp_type, 31
        )
        if field.name in ("shelf", "shelves", "allocation", "count") and random.random() < 0.9:
            return 2 if field.name == "allocation" else 1
        return random.choice([0, 0, 0, 1, 1, 2, 3, 4, 7, 2 ** (bits - 1), 2**bits - 1])

    if field.message_type and field.message_type.GetOptions().map_entry:
        return {random.choice(TEXTS): random.choice(TEXTS) for _ in range(random.randrange(3))}
    return [one() for _ in range(random.choice([0, 1, 1, 1, 2, 4]))] if field.is_repeated else one()


def call(channel, name, requests):
    """The responses. It must end by itself, with them or with a refusal."""
    method, responses = METHODS[name], []
    parse = GetMessageClass(method.output_type).FromString
    encoded = [each.SerializeToString() for each in requests]
    try:
        responses += channel.stream_stream(f"/kvrouterd.v1.{name}", None, parse)(iter(encoded), timeout=30)
    except grpc.RpcError as error:
        assert error.code() in REFUSALS and error.details(), f"{error.details()}, for {requests}"
    return responses


@pytest.fixture
def stocked(connect, fleet):
    """Node A holds the pages that the fuzzer names, and others that must come through unharmed."""
    commands = [
        {"hello": {"protocol_version": PROTOCOL_VERSION}},
        {"stream_pages": True},
        {"id": 1, "register": SHELF},
    ]
    commands += [{"id": 2, "store": {"shelf": 1, "hashes": join_hashes(HASHES[:4])}}]
    with grpc.insecure_channel(fleet.a.address) as channel:
        commands += [
            {"id": 2, "seal": {"first_page": 0, "data": bytes(4 * 128)}},
            {"id": 2, "finish": {"status": 1}},
        ]
        call(channel, "EngineService/Session", [engine_pb2.SessionRequest(commands=commands)])
    writer, reader = Engine(connect(fleet.a), 8), Engine(connect(fleet.b), 8)
    hashes = writer.publish(8)
    yield fleet
    reader.wait_for(hashes)
    assert summary(reader.load(hashes)) == (8, "ok") and reader.has_pages_of(writer, 8)


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"EngineService/Session", "PeerService/Link"}))
def test_any_request_is_answered_or_refused(stocked, name):
    random, method, answered = Random(name), METHODS[name], 0
    daemon = (
        stocked.router
        if name.startswith("Router")
        else stocked.b
        if name.startswith("Control")
        else stocked.a
    )
    with grpc.insecure_channel(daemon.listen, GRPC_OPTIONS) as channel:
        for _ in range(ROUNDS):
            requests = [random_message(random, method.input_type) for _ in range(1 + method.client_streaming)]
            if method.name == "Inventory" and random.random() < 0.9:
                for sequence, request in enumerate(requests, 1):
                    request.sequence = sequence
                # Under node C's address, so that nothing is sent elsewhere. C then reports afresh.
                requests.insert(0, hello(1, stocked.c.listen))
            answered += bool(call(channel, name, requests))
        if name.startswith("ControlService/Set"):
            # A setting lasts, and the other tests share the node. An empty request restores the default.
            assert call(channel, name, [GetMessageClass(method.input_type)()])
    assert answered, "the fuzzer never got past the first checks"


@pytest.mark.parametrize("streamed", [False, True])
def test_any_commands_stay_within_the_pool(stocked, streamed):
    random, seen = Random(streamed), set()
    opening = [{"hello": {"protocol_version": PROTOCOL_VERSION}}, {"stream_pages": streamed}]
    opening += [{"id": 1, "register": SHELF}, {"id": 2, "allocate": {"shelf": 1, "slots": 4}}]

    def requests():
        commands = [random_message(random, engine_pb2.Command.DESCRIPTOR) for _ in range(40)]
        for number, command in enumerate(commands, 3):
            is_sequel = command.WhichOneof("kind") in ("seal", "release", "finish")
            command.id = random.randint(max(2, number - 6), number) if is_sequel else number
        # Or a streamed session would last until they lapsed.
        commands += [{"id": each.id, "finish": {}} for each in commands if each.load.hold_ms]
        return [engine_pb2.SessionRequest(commands=each) for each in (opening, commands[:20], commands[20:])]

    for number in range(2 * ROUNDS):
        with grpc.insecure_channel((stocked.a, stocked.b)[number % 2].address) as channel:
            events = [
                event for each in call(channel, "EngineService/Session", requests()) for event in each.events
            ]
        for event in events:
            seen.add(event.WhichOneof("kind"))
            offsets = memoryview(event.chunk.offsets + event.reserved.offsets).cast("Q")
            assert max([event.allocated.offset, *offsets]) <= 256 * MIB - 64 < 1 << POOL_SHIFT
    assert {"coverage", "reserved", "chunk", "end"} <= seen


def test_any_pulls_and_notices_are_answered_or_refused(stocked):
    async def converse(worker, channel, random):
        """One link, for up to three pulls. Returns the pages that came."""
        stream, pages = peer_pb2_grpc.PeerServiceStub(channel).Link(), 0
        await stream.write(
            peer_pb2.LinkRequest(
                greeting={"protocol_version": PROTOCOL_VERSION, "ucx_address": worker.address}
            )
        )
        theirs = (await stream.read()).greeting
        endpoint, ended = worker.connect(theirs.ucx_address), asyncio.ensure_future(stream.read())
        for _ in range(3):
            pull, answered = random_message(random, peer_pb2.Pull.DESCRIPTOR), asyncio.Future()
            pull.first_tag = random.getrandbits(63)
            buffers = [protocol.frame_buffer(16), *np.zeros((len(pull.message_pages), 4096), np.uint8)]
            endpoint.receive(buffers, pull.first_tag, answered.set_result)
            endpoint.send([frame(pull)], theirs.pull_tag, lambda _: None)
            await asyncio.wait([answered, ended], return_when=asyncio.FIRST_COMPLETED)
            if ended.done() or answered.result():
                break
            pages += peer_pb2.Pulled.FromString(unframe(buffers[0])).pages
        else:
            await stream.write(random_message(random, peer_pb2.LinkRequest.DESCRIPTOR))
            await stream.done_writing()
        await asyncio.gather(ended, return_exceptions=True)
        assert await stream.code() in {grpc.StatusCode.OK, *REFUSALS}, await stream.details()
        endpoint.close()
        return pages

    async def scenario(transport):
        random = Random(0)
        async with grpc.aio.insecure_channel(stocked.a.listen, GRPC_OPTIONS) as channel:
            assert sum([await converse(transport.receiver, channel, random) for _ in range(ROUNDS)])

    with_transport(scenario)


WORDS = st.sampled_from(
    [
        "type",
        "block_hashes",
        "medium",
        "GPU",
        "BlockStored",
        "BlockRemoved",
        "AllBlocksCleared",
        "00" * 8,
        "format",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


def test_any_json_for_the_router_is_answered_or_refused(fleet):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    fields = {"model": st.just("fuzz") | VALUES, "hashes": st.just(["00" * 8]) | VALUES}

    @given(
        st.sampled_from(["match", "route"]),
        st.fixed_dictionaries(fields, optional={"tenant": VALUES, "candidates": VALUES}),
    )
    def run(path, body):
        try:
            opener.open(f"http://{fleet.router.http}/v1/{path}", json.dumps(body).encode(), 20).close()
        except urllib.error.HTTPError as error:
            assert error.code == 400 and json.load(error)["error"]

    run()


EVENTS = st.tuples(WORDS, VALUES | st.lists(st.binary(max_size=9))) | st.fixed_dictionaries(
    {"type": WORDS, "block_hashes": VALUES}
)
PAYLOADS = st.binary(max_size=12) | (
    VALUES | st.tuples(st.just(0), st.lists(EVENTS | VALUES, max_size=3))
).map(msgpack.packb)


@given(
    st.lists(
        st.tuples(st.just(b""), st.binary(max_size=2), PAYLOADS)
        | st.lists(st.binary(max_size=2), min_size=1),
        max_size=3,
    )
)
def test_any_engine_events_are_applied_or_counted(batches):
    async def receive():
        if not unread:
            raise EOFError
        return unread.pop(0)

    unread = [*batches, [b"", bytes(8), msgpack.packb([0, [["AllBlocksCleared"], ["BlockStored", [7]]]])]]
    metrics = SimpleNamespace(engine_event_errors=SimpleNamespace(inc=int))
    cache = EngineCache(Journals(), "vllm")
    with zmq.asyncio.Context() as context:
        stream = EventStream(context, "inproc://events", True, cache, metrics)
        socket, stream._socket = stream._socket, SimpleNamespace(recv_multipart=receive)
        with socket, stream._monitor, pytest.raises(EOFError):
            asyncio.run(stream._read_events())
    assert list(cache.copies) == [(7).to_bytes(8, "big")]


@given(
    st.binary(max_size=8) | VALUES.map(json.dumps).map(str.encode),
    st.sampled_from(list(Record.__annotations__)),
    VALUES,
)
def test_any_handoff_record_is_usable_or_a_value_error(page, field, value):
    fields = {"format": 1, **asdict(Record(1, 1, 1, 0, "", {}, {})), field: value}
    for each in (page, json.dumps(fields).encode(), b"[" * 30_000):
        with suppress(ValueError):
            record = Record.decode(each)
            assert len(record.page_hashes(2)) == 2 and record.tokens + record.position >= 0
            bytes.fromhex(record.metadata_hex), record.identity.items(), record.shard_identity.items()


def test_any_damage_to_a_state_folder_opens_within_the_pools_or_is_named(tmp_path):
    random, folder, recovered = Random(0), tmp_path / "state", 0
    for _ in range(2 * ROUNDS):
        with tarfile.open(FIXTURE) as archive:
            archive.extractall(folder, filter="data")
        for path in random.sample(sorted(each for each in folder.rglob("*") if each.is_file()), 2):
            data = bytearray(path.read_bytes())
            if path.suffix == ".json" and random.random() < 0.7:
                value = random.choice([None, "x", [], [-1], [1e999], {"a": 1}, [[]], [2**70], 5])
                data = json.dumps(
                    json.loads(data) | {random.choice(["identity", "shard", "band_bytes"]): value}
                ).encode()
            elif random.random() < 0.3:
                del data[random.choice([0, 9, 70, random.randrange(len(data))]) :]
            else:
                data[random.randrange(min(len(data), random.choice([32, 2000])))] ^= 1 << random.randrange(8)
            path.write_bytes(data)
        try:
            with open_pools(folder, 65536, {}, {folder: MIB}, 1, False, False) as pools:
                for ledger, size_bytes in zip(
                    pools.ledgers.values(), (65536, pools.disk.written_bytes), strict=True
                ):
                    for found in ledger.read(size_bytes):
                        assert (
                            0
                            <= found.offsets.min()
                            <= found.offsets.max()
                            <= size_bytes - found.spec.page_bytes
                        )
                        recovered += len(found.hashes)
        except StartupError as error:
            assert "format version" in str(error)
        shutil.rmtree(folder)
    assert recovered
