import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvrouterd.cli.cluster import Cluster, free_address
from kvrouterd_client import Client, _session
from tests.conftest import check_clean
from tests.support import MIB, Engine, flip_bit, new_hashes, summary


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
    monkeypatch.setattr(_session.MappedPools, "_find", lambda *_: Path("/no/such/volume"))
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
