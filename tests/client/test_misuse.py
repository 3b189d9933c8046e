"""Misuse raises at once, in one line, with or without a node."""

import numpy as np
import pytest

from kvrouterd_client import Client
from tests.support import new_hashes, summary

KV = np.zeros((4, 8), np.float16)
TWO = new_hashes(2)


@pytest.fixture
def client(tmp_path):
    with Client(f"unix:{tmp_path}/absent") as client:
        yield client


def register(client, **changes):
    return client.register(**{"model": "m", "page_tokens": 16, "layers": [KV], **changes})


@pytest.mark.parametrize("address", ["", "127.0.0.1", "/tmp/node.sock", "unix:", "unix:/" + "x" * 200, 7])
def test_addresses(address):
    with pytest.raises(ValueError, match=r"address|socket path"):
        Client(address)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": ""}, "model must not be empty"),
        ({"model": None}, "model must be a string"),
        ({"model": "x" * 100_000}, "exceed 65536"),
        ({"tenant": 3}, "tenant must be a string"),
        ({"page_tokens": 0}, "page_tokens must be an integer of at least 1"),
        ({"layers": []}, "layers must be a list"),
        ({"layers": KV}, "layers must be a list"),
        ({"layers": [()]}, "layer 0 has no tensors"),
        ({"layers": [(KV, "v")]}, "part 1 of layer 0 must be a torch tensor"),
        ({"layers": [KV, KV[:3]]}, "layer 1 has 3 slots"),
        ({"layers": [KV[:, :0]]}, r"shape \(4, 0\)"),
        ({"layers": [np.array(1.0)]}, "slot axis"),
        ({"layers": [KV.astype(object)]}, "Python objects"),
        ({"shard": (2, 2)}, "index < count"),
        ({"shard": 1}, r"\(index, count\)"),
    ],
)
def test_register(client, changes, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        register(client, **changes)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("method", ["store", "load"])
@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((TWO, [0]), ValueError, "2 pages but 1 slots"),
        ((TWO, [0, -1]), IndexError, "slot -1 is out of range"),
        ((TWO, [0, 4]), IndexError, "slot 4 is out of range"),
        ((TWO, [0, 1.0]), ValueError, "slots must be integers"),
        ((TWO, [[0], [1, 2]]), ValueError, "flat list"),
        (([b"short"], [0]), ValueError, "8 to 32 bytes, not 5"),
        (([b"x" * 33], [0]), ValueError, "8 to 32 bytes, not 33"),
        (([b"x" * 8, b"x" * 9], [0, 1]), ValueError, "one length"),
        (([TWO[0].hex()], [0]), ValueError, "must be bytes, not str"),
        ((TWO[0], [0]), ValueError, "list of bytes"),
        ((TWO[:1] * 2, [0, 1]), ValueError, "repeats"),
        ((TWO, [0, 1], -1), ValueError, "timeout"),
        ((TWO, [0, 1], float("nan")), ValueError, "timeout"),
    ],
)
def test_transfers(client, method, arguments, error, cause):
    with pytest.raises(error, match=cause):
        getattr(register(client), method)(*arguments)


def test_loads(client):
    with pytest.raises(ValueError, match="slot 1 is given for two pages"):
        register(client).load(TWO, [1, 1])
    with pytest.raises(ValueError, match="read-only"):
        register(client, layers=[np.broadcast_to(KV[0], KV.shape)]).load(TWO, [0, 1])
    with pytest.raises(IndexError, match="layer 1 is out of range"):
        register(client).load(TWO, [0, 1]).wait_layer(1)


def test_an_absent_node_is_a_miss(client):
    cache = register(client)
    for transfer in (cache.store(TWO, [0, 1]), cache.load(TWO, [0, 1]), cache.start_lookup(TWO)):
        assert summary(transfer) == (0, "unavailable")
        assert "absent" in transfer.result().detail
    assert cache.load(TWO, [0, 1], layerwise=True).wait_layer(0) == 0
