import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvrouterd.cli.cluster import Cluster, free_address
from kvrouterd_client import Client
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import join_hashes
from kvrouterd_client._session import session
from tests.conftest import check_clean
from tests.support import MIB, Engine, RawSession, flip_bit, new_hashes, summary


@pytest.fixture(scope="module")
def nodes():
    with Cluster() as cluster:
        router, address = cluster.router(), free_address()
        cluster.node(32 * MIB, router, "--client-listen", address).tcp = address
        cluster.node(32 * MIB, router)
        cluster.wait_ready()
        yield cluster.daemons[1:]
        check_clean(cluster.daemons)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_client_on_tcp_shares_pages_with_mapped_ones(nodes, connect, layerwise):
    with Client(nodes[0].tcp) as client:
        streamed, mapped = Engine(client, 150), Engine(connect(nodes[1]), 150)
        store = streamed.store(hashes := new_hashes(150), layerwise=layerwise)
        for layer in range(4):
            store.layer_ready(layer)
        assert summary(store) == (150, "ok")
        mapped.wait_for(hashes)
        assert summary(mapped.load(hashes)) == (150, "ok") and mapped.has_pages_of(streamed, 150)

        mapped.kv += 1
        streamed.wait_for(hashes := mapped.publish(150))
        assert summary(streamed.load(hashes, layerwise=layerwise)) == (150, "ok")
        assert streamed.has_pages_of(mapped, 150)
        with streamed.cache.claim(hashes) as claim:
            assert np.array_equal(claim.view(149, 3), mapped.kv[3, 149])
        assert summary(streamed.cache.offer(hashes[0].hex(), range(2), tokens=20)) == (2, "ok")
        assert summary(mapped.cache.take(hashes[0].hex(), range(2), tokens=20)) == (2, "ok")


def test_a_client_that_cannot_map_the_pool_falls_back_with_a_warning(nodes, connect, monkeypatch, caplog):
    monkeypatch.setattr(session.MappedPools, "_find", lambda *_: Path("/no/such/volume"))
    writer, reader = Engine(connect(nodes[0]), 40), Engine(connect(nodes[0]), 40)
    assert "pages go through gRPC" in caplog.text
    hashes = writer.publish(40)
    assert summary(reader.load(hashes)) == (40, "ok") and reader.has_pages_of(writer, 40)
    flip_bit(nodes[0], writer.kv[3, 35, :32])
    assert summary(reader.load(hashes)) == (35, "corrupt")


@pytest.mark.slow
def test_the_documented_grpcurl_example_works(nodes):
    assert shutil.which("grpcurl"), "run `make test-slow`, which installs grpcurl"
    manual = (Path(__file__).parents[2] / "docs/tiers.md").read_text()
    script = re.search(r"```sh\n(grpcurl.*?)```", manual, re.DOTALL)[1]
    script = script.replace("unix:/dev/shm/kvrouterd/node.sock", nodes[0].address)
    output = subprocess.run(script, shell=True, check=True, capture_output=True, text=True).stdout
    assert '"data": "aGVsbG8gS1Y="' in output and "STATUS_INVALID" not in output


def test_a_seal_without_checksums_skips_the_pages_that_are_held(nodes):
    hashes = new_hashes(2)
    with RawSession(nodes[0]) as session:
        session.tell(0, stream_pages=True)
        session.ask(1, register=engine_pb2.Register(shard={"count": 1}, band_bytes=[4]))
        for operation, pages in ((2, 1), (3, 2)):
            session.ask(
                operation,
                store=engine_pb2.Store(shelf=1, hashes=join_hashes(hashes[:pages]), timeout_ms=9000),
            )
            assert "first_page" in session.ask(operation, seal=engine_pb2.Seal(data=b"AAAA")).end.detail
            session.tell(operation, seal=engine_pb2.Seal(first_page=0, data=b"AAAABBBB"[: 4 * pages]))
            assert session.ask(operation, finish=engine_pb2.Finish(status="STATUS_OK")).end.pages == pages
        load = engine_pb2.Load(shelf=1, hashes=join_hashes(hashes), timeout_ms=9000)
        assert session.ask(4, load=load).chunk.data == b"AAAABBBB"
