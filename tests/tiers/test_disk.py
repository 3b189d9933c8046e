import resource

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.serving.hints import write_hint
from kvrouterd_client import RouterClient
from kvrouterd_client._protocol.generated import common_pb2, peer_pb2, peer_pb2_grpc
from kvrouterd_client._protocol.wire import join_hashes
from tests.conftest import check_clean
from tests.support import MIB, Engine, Stream, claimed, eventually, kill, pool_pages, restart, summary


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    with Cluster() as cluster:
        router, folder = cluster.router(), tmp_path_factory.mktemp("disk")
        cluster.node(4 * MIB, router, "--disk-pool", f"{folder}=32MiB").disk = folder
        cluster.node(64 * MIB, router)
        cluster.wait_ready()
        yield cluster.daemons
        check_clean(cluster.daemons)


def spill(engine, node, prefixes=4):
    """Stores prefixes of 2.5 MiB. All but the last end up on disk."""
    stored = [engine.publish(40) for _ in range(prefixes)]
    eventually(lambda: claimed(node) == 0)
    return stored


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("remote", [False, True])
def test_evicted_pages_load_from_disk(daemons, connect, remote, layerwise):
    router, node, peer = daemons
    writer, reader = Engine(connect(node), 40), Engine(connect(peer if remote else node), 40)
    stored = spill(writer, node)
    with RouterClient(router.listen) as routing:
        eventually(lambda: routing.match("test", stored[0]).fleet_pages == 40)
        eventually(lambda: routing.match("test", stored[0]).nodes[node.listen].host_pages == 0)
        assert routing.match("test", stored[0]).nodes[node.listen].disk_pages == 40
    read_bytes = node.metric("kvrouterd_disk_read_bytes_total")
    for hashes in stored:
        reader.wait_for(hashes)
        reader.kv[:] = 0
        assert summary(reader.load(hashes, layerwise=layerwise, keep=False)) == (40, "ok")
        assert reader.has_pages_of(writer, 40)
    assert node.metric("kvrouterd_disk_read_bytes_total") - read_bytes >= 7 * MIB


def test_a_hinted_source_says_which_pages_are_on_its_disk(daemons, connect):
    _, node, peer = daemons
    writer, reader = Engine(connect(node), 40), Engine(connect(peer), 40)
    oldest, *_, newest = spill(writer, node)
    hashes = [*newest[:2], *oldest[2:]]
    query = {"namespace": writer.cache._layout.specs[0].namespace, "hashes": join_hashes(hashes)}
    with Stream(node.listen, peer_pb2_grpc.PeerServiceStub, "Survey") as stream:
        stream.send(peer_pb2.SurveyRequest(queries=[query]))
        found = {each.tier: list(each.runs) for each in stream.receive().answers[0].holdings}
    assert found == {common_pb2.TIER_HOST: [0, 2], common_pb2.TIER_DISK: [2, 40]}
    assert summary(reader.load(hashes, keep=False, hint=write_hint(node.listen, hashes))) == (40, "ok")
    assert reader.has_pages_of(writer, 40)


def test_a_kept_page_returns_to_memory_and_displaces_others_to_disk(daemons, connect):
    _, node, _ = daemons
    engine = Engine(connect(node), 40)
    stored = spill(engine, node)
    assert summary(engine.load(stored[0], keep=True)) == (40, "ok")
    read_bytes = node.metric("kvrouterd_disk_read_bytes_total")
    assert summary(engine.load(stored[0])) == (40, "ok")
    assert node.metric("kvrouterd_disk_read_bytes_total") == read_bytes
    assert [engine.cache.lookup(hashes).pages for hashes in stored] == [40] * 4


def test_the_disk_keeps_to_its_size_and_outlasts_a_reboot(daemons, connect):
    _, node, _ = daemons
    engine = Engine(connect(node), 40)
    stored = spill(engine, node, 20)
    assert engine.cache.lookup(stored[0]).pages == 0
    assert 30 * MIB < sum(path.stat().st_size for path in node.disk.rglob("*") if path.is_file()) <= 32 * MIB
    pages = pool_pages(node, "disk")
    node.stop()
    (node.folder / "host.pool").unlink()
    restart(node)
    assert (pool_pages(node, "host"), pool_pages(node, "disk")) == (0, pages)
    reader = Engine(connect(node), 40)
    assert summary(reader.load(stored[-3])) == (40, "ok") and reader.has_pages_of(engine, 40)


@pytest.mark.parametrize("remote", [False, True])
def test_a_flipped_bit_on_disk_is_a_miss_and_a_metric(daemons, connect, remote):
    _, node, peer = daemons
    writer, other, reader = (
        Engine(connect(node), 40),
        Engine(connect(node), 40),
        Engine(connect(peer if remote else node), 40),
    )
    hashes = writer.publish(40)
    spill(other, node, 2)
    reader.wait_for(hashes)
    with open(node.disk / "disk.pool", "r+b") as pool:
        pool.seek(pool.read().index(writer.kv[1, 7, :32].tobytes()))
        pool.write(bytes([writer.kv[1, 7, 0] ^ 1]))
    failures = node.metric("kvrouterd_checksum_failures_total")
    assert summary(reader.load(hashes, keep=False)) == (7, "corrupt")
    eventually(lambda: writer.cache.lookup(hashes).pages == 7)
    assert node.metric("kvrouterd_checksum_failures_total") == failures + 1


def test_a_full_or_failing_disk_leaves_memory_working(cluster, connect, tmp_path):
    node = cluster.node(4 * MIB, None, "--disk-pool", f"{tmp_path}=32MiB")
    node.wait_ready()
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (5 * MIB, 5 * MIB))
    writer, reader = Engine(connect(node), 40), Engine(connect(node), 40)
    stored = spill(writer, node, 6)
    assert node.metric("kvrouterd_disk_degraded") == 1 and node.metric("kvrouterd_disk_errors_total") > 0
    for hashes in (stored[-1], stored[0]):
        assert summary(reader.load(hashes, keep=False)) == (40, "ok") and reader.has_pages_of(writer, 40)

    (tmp_path / "disk.pool").write_bytes(b"")
    assert summary(reader.load(stored[0])) == (0, "miss")
    assert summary(reader.load(writer.publish(40))) == (40, "ok")
    kill(node)
