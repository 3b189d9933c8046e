import shutil
import signal
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouterd.errors import StartupError
from kvrouterd.pools.ledger import Ledger
from kvrouterd_client import page_hashes
from tests.cluster.test_faults import stopped_client
from tests.support import (
    MIB,
    Engine,
    claimed,
    eventually,
    flip_bit,
    kill,
    new_hashes,
    pool_pages,
    restart,
    summary,
)

FIXTURE = Path(__file__).with_name("format-1.tar.gz")


def reconnected(engine, hashes):
    eventually(lambda: engine.cache.lookup(hashes).status != "unavailable")
    return engine


def test_sealed_pages_come_back_and_are_announced(cluster, connect):
    router = cluster.router()
    a, b = cluster.node(8 * MIB, router), cluster.node(8 * MIB, router)
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 40), Engine(connect(b), 40)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        hashes = reconnected(writer, new_hashes(1)).publish(40)
        assert summary(writer.cache.offer("request", range(2), tokens=32)) == (2, "ok")
        restart(a, signal_number=signal_number)
        reader.wait_for(hashes)
        reader.kv[:] = 0
        assert summary(reader.load(hashes, keep=False)) == (40, "ok") and reader.has_pages_of(writer, 40)
    assert pool_pages(a, "host") == 80

    kill(a)
    flip_bit(a, writer.kv[2, 30, :32])
    restart(a)
    assert pool_pages(a, "host") == 79 and a.metric("kvrouterd_checksum_failures_total") == 1


def test_a_changed_size_or_format_is_named(cluster, connect):
    node = cluster.node(2 * MIB, None)
    node.wait_ready()
    Engine(connect(node), 8).publish(8)
    restart(node, "--host-pool", "4MiB")
    assert "keeps its pages" in node.log and pool_pages(node, "host") == 8
    for name in ("host.pool", "host.pages"):
        kill(node)
        with open(node.folder / name, "r+b") as file:
            file.seek(8), file.write(b"\x63")
        with pytest.raises(StartupError, match=f"{name} has format version 99.*--start-empty"):
            restart(node, "--host-pool", "4MiB")
        with open(node.folder / name, "r+b") as file:
            file.seek(8), file.write(b"\x01")
    restart(node, "--host-pool", "4MiB")
    assert pool_pages(node, "host") == 8
    restart(node)
    assert "keeps 8 of its 8 pages" in node.log and pool_pages(node, "host") == 8

    Engine(connect(node), 8).publish(8)
    restart(node, "--start-empty", "--release-on-stop")
    assert pool_pages(node, "host") == 0
    node.stop()
    assert not list(node.folder.glob("host.*"))


def test_a_writer_frozen_across_a_restart_harms_no_page(cluster, connect):
    node = cluster.node(2 * MIB, None, "--no-checksums")
    node.wait_ready()
    unsealed = new_hashes(1)
    with stopped_client(node, "store", unsealed) as process:
        restart(node)
        engine, reader = (Engine(connect(node), 2, page_bytes=MIB) for _ in "ab")
        assert engine.cache.lookup(unsealed).pages == 0
        hashes = new_hashes(2)
        assert summary(engine.store(hashes)) == (1, "full")
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == b"0\n"
    eventually(lambda: claimed(node) == 0)
    assert summary(engine.store(hashes)) == (2, "ok")
    assert summary(reader.load(hashes)) == (2, "ok") and reader.has_pages_of(engine, 2)


@pytest.mark.parametrize(
    ("tier", "kills"),
    [
        ("host", 2),
        ("disk", 2),
        pytest.param("host", 20, marks=pytest.mark.slow),
        pytest.param("disk", 20, marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_any_point_never_yields_a_wrong_page(cluster, connect, tmp_path, tier, kills):
    """The host pool runs without checksums, so only its ledger stands between a kill and a wrong byte."""
    node = cluster.node(
        4 * MIB, None, *(["--disk-pool", f"{tmp_path}=16MiB"] if tier == "disk" else ["--no-checksums"])
    )
    node.wait_ready()
    random, stored, found = np.random.default_rng(5), [], 0
    for _ in range(kills):
        writer, killer = (
            Engine(connect(node), 12),
            threading.Timer(random.uniform(0.05, 0.2), node.process.kill),
        )
        writer.store(new_hashes(1)).result()
        killer.start()
        while node.process.poll() is None and len(stored) < 20_000:
            writer.kv[:, :, :8] = np.frombuffer(len(stored).to_bytes(8), np.uint8)
            stored.append((new_hashes(12), writer.kv[:, :, :64].copy()))
            writer.store(stored[-1][0]).result()
        killer.join()
        restart(node)
        reader = Engine(connect(node), 12)
        for hashes, heads in reversed(stored):
            pages = reader.load(hashes, keep=False).result().pages
            assert np.array_equal(reader.kv[:, :pages, :64], heads[:, :pages])
            found += pages
        del stored[:-40]
        assert tier == "disk" or node.metric("kvrouterd_checksum_failures_total") == 0
    assert found > 24 * kills


def fixture_engine(client):
    """Its pages are those in the fixture: 12 in the host pool, and 12 on disk."""
    engine = Engine(client, 24, page_bytes=4096, model="fixture")
    engine.kv[:] = np.arange(4 * 24).reshape(4, 24, 1)
    return engine, page_hashes(range(24), 1)


def test_format_1_opens(cluster, connect, tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    node = cluster.node(
        65536,
        None,
        "--state-dir",
        str(tmp_path),
        "--socket",
        str(cluster.folder / "0/node.sock"),
        "--disk-pool",
        f"{tmp_path}=1MiB",
    )
    node.wait_ready()
    assert (pool_pages(node, "host"), pool_pages(node, "disk")) == (12, 12)
    (engine, hashes), reader = (
        fixture_engine(connect(node)),
        Engine(connect(node), 24, page_bytes=4096, model="fixture"),
    )
    assert summary(reader.load(hashes)) == (24, "ok") and reader.has_pages_of(engine, 24)


@settings(max_examples=60)
@given(
    name=st.sampled_from(["disk.pages", "shelf"]),
    edits=st.lists(st.tuples(st.integers(0, 3000), st.binary(max_size=9)), max_size=4),
    cut=st.none() | st.integers(0, 3000),
)
def test_a_damaged_ledger_gives_only_pages_that_it_had(tmp_path_factory, name, edits, cut):
    def read():
        ledger = Ledger(folder / "disk", 0, lambda write: write(), 1000)
        try:
            return {
                (each.spec.id, offset, page_hash, checksums.tobytes())
                for each in ledger.read(MIB)
                for offset, page_hash, checksums in zip(
                    each.offsets, each.hashes, each.checksums, strict=True
                )
            }
        finally:
            ledger.close()

    folder = tmp_path_factory.mktemp("ledger")
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(folder, filter="data")
    whole, path = read(), folder / name if name != "shelf" else next((folder / "disk.shelves").iterdir())
    data = bytearray(path.read_bytes())
    for position, new in edits:
        data[position % len(data) : position % len(data) + len(new)] = new
    path.write_bytes(data[:cut])
    try:
        assert len(whole) == 12 and read() <= whole
    except StartupError as error:
        assert "format version" in str(error)
    shutil.rmtree(folder)
