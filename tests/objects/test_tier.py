"""Real nodes on a shared folder, and with `make test-s3` on a real S3 server too."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd_client import Client, page_hashes
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    command,
    eventually,
    generate,
    new_hashes,
    restart,
    summary,
)


def stored(node):
    return node.metric("kvrouterd_object_store_pages")


def start(cluster, bucket, *flags, pool_bytes=16 * MIB, router=None):
    node = cluster.node(pool_bytes, router, bucket.flag, *flags)
    node.wait_ready()
    return node


def pin(engine, pages):
    hashes = engine.publish(pages)
    assert summary(engine.cache.pin(hashes, 60)) == (pages, "ok")
    return hashes


def problems(node):
    report = json.loads(command("status", "--json", "--interval=200ms", "--node", node.listen).stdout)
    return {each["kind"]: each["what"] for each in report["problems"]}


def test_only_pinned_and_reused_pages_are_written_and_each_once(cluster, connect, bucket):
    router = cluster.router()
    a, b = (start(cluster, bucket, router=router) for _ in "ab")
    writer, reader = Engine(connect(a), 8), Engine(connect(b), 8)
    once, local, remote, prefetched = (writer.publish(pages) for pages in (8, 4, 2, 8))
    assert summary(writer.cache.prefetch(prefetched)) == (8, "ok")
    assert summary(writer.cache.offer("request", range(8), tokens=128)) == (8, "ok")
    assert summary(reader.cache.take("request", range(8), tokens=128)) == (8, "ok")
    reader.wait_for(remote)
    assert summary(writer.load(local)) == (4, "ok") and summary(reader.load(remote)) == (2, "ok")
    pinned = pin(writer, 1)
    eventually(lambda: stored(a) == 7)
    a.stop(), b.stop()
    assert 7 * PAGE_BYTES < sum(bucket.sizes().values()) < 8 * PAGE_BYTES
    fresh = Engine(connect(start(cluster, bucket)), 8)
    for hashes in (local, remote, pinned):
        fresh.wait_for(hashes)
    assert fresh.cache.lookup(once).pages == fresh.cache.lookup(prefetched).pages == 0


@pytest.mark.parametrize("flags", [(), ("--span-gaps",)], ids=["plain", "spare room"])
def test_every_kind_of_load_mixes_the_store_with_other_sources(cluster, connect, bucket, flags):
    first = start(cluster, bucket, pool_bytes=64 * MIB)
    writer = Engine(connect(first), 300)
    writer.kv &= 15  # So that it is compressed.
    hashes = pin(writer, 300)
    first.stop()  # A stop writes what is waiting.
    assert len(bucket.sizes()) == 3 and sum(bucket.sizes().values()) < 0.6 * 300 * PAGE_BYTES

    node = start(cluster, bucket, *flags, pool_bytes=8 * MIB)
    reader = Engine(connect(node), 300)
    reader.wait_for(hashes)
    assert summary(writer_on(connect(node), writer).store(hashes[:120], first=100)) == (20, "ok")
    for options in ({}, {"layerwise": True}, {"keep": True}):
        reader.kv[:] = 0
        assert summary(reader.load(hashes, timeout=60, **options)) == (300, "ok")
        assert reader.has_pages_of(writer, 300)
    direct = connect(node).allocate(model="test", page_tokens=16, layers=[each[:8] for each in reader.kv])
    assert direct.direct and summary(direct.load(hashes[:8], range(8), timeout=60)) == (8, "ok")
    assert np.array_equal(direct.layers, writer.kv[:, :8])
    assert Engine(connect(node), 1, tenant="other").cache.lookup(hashes).pages == 0


def writer_on(client, writer):
    twin = Engine(client, writer.kv.shape[1])
    twin.kv[:] = writer.kv
    return twin


def test_pages_on_disk_are_written_too(cluster, connect, folder, tmp_path):
    node = start(cluster, folder, f"--disk-pool={tmp_path}/disk=64MiB", pool_bytes=2 * MIB)
    writer = Engine(connect(node), 4)
    hashes = writer.publish(4)
    eventually(
        lambda: writer.store(new_hashes(4)).result() and node.metric("kvrouterd_spilled_pages_total") > 8
    )
    assert summary(writer.load(hashes, keep=False)) == (4, "ok")
    eventually(lambda: stored(node) == 4)
    reader = Engine(connect(start(cluster, folder)), 4)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes)) == (4, "ok") and reader.has_pages_of(writer, 4)


def test_a_new_fleet_gives_a_real_model_its_prefix(bucket, real_model):
    from kvrouterd_client.connectors.transformers import FleetCache

    model, prompt = real_model
    tokens = (prompt.shape[1] - 1) // 64 * 64
    with Cluster() as cluster:
        node = start(cluster, bucket, pool_bytes=64 * MIB, router=cluster.router())
        with Client(node.address) as client:
            cache = FleetCache(client, model, page_tokens=64, revision="1", timeout=60)
            cold = generate(model, prompt, past := cache.restore(prompt))
            cache.store(prompt, past)
            assert cache.restore(prompt).get_seq_length() == tokens
            eventually(lambda: stored(node) == tokens // 64)
    assert not cluster.folder.exists()
    with Cluster() as cluster:
        node = start(cluster, bucket, pool_bytes=64 * MIB, router=cluster.router())
        eventually(lambda: stored(node))
        with Client(node.address) as client:
            past = FleetCache(client, model, page_tokens=64, revision="1", timeout=60).restore(prompt)
            assert past.get_seq_length() == tokens and generate(model, prompt, past) == cold
        assert node.metric("kvrouterd_object_store_transfer_bytes_total", op="read") > 0


@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_a_damaged_object_is_a_miss_and_is_written_again(cluster, connect, bucket, harm):
    first = start(cluster, bucket)
    writer = Engine(connect(first), 4)
    hashes = pin(writer, 4)
    eventually(lambda: stored(first) == 4)
    reader = Engine(connect(node := start(cluster, bucket)), 4)
    reader.wait_for(hashes)
    (name,) = bucket.sizes()
    data = bytearray(bucket.store.get(name).bytes())
    data[-1] ^= 1
    bucket.store.delete(name) if harm == "deleted" else bucket.store.put(
        name, bytes(data[: -1 if harm == "cut" else None])
    )
    result = reader.load(hashes).result()
    assert result.pages == (3 if harm == "flipped" else 0) and reader.has_pages_of(writer, result.pages)
    eventually(lambda: not bucket.sizes() and stored(node) == 0)
    assert (
        summary(writer_on(connect(node), writer).store(hashes)) == summary(reader.load(hashes)) == (4, "ok")
    )
    eventually(lambda: stored(node) == 4)


def test_clear_quotas_and_the_size_limit_apply(cluster, connect, bucket):
    bucket.store.put("v1/not/ours.kvo", b"stays")
    node = start(cluster, bucket, "--object-store-size=1MiB", "--object-store-quota=red=300KiB")
    plain, red = Engine(connect(node), 4), Engine(connect(node), 4, tenant="red")
    other = Engine(connect(node), 4, model="other")
    prompts = []
    for number, engine in enumerate((red, red, plain), 1):
        prompts.append(pin(engine, 4))
        eventually(
            lambda number=number: node.metric("kvrouterd_object_store_calls_total", op="write") == number
        )
    eventually(lambda: len(bucket.sizes()) == 1 + 2)
    for number in (4, 5):
        pin(other, 4)
        eventually(
            lambda number=number: node.metric("kvrouterd_object_store_calls_total", op="write") == number
        )
    eventually(lambda: len(bucket.sizes()) == 1 + 3 and stored(node) == 12)

    restart(node, "--start-empty")
    eventually(lambda: stored(node) == 12)
    assert command("clear", "--model=other", "--node", node.address).stdout == "8 pages dropped\n"
    assert len(bucket.sizes()) == 1 + 1 and bucket.store.get("v1/not/ours.kvo").bytes() == b"stays"
    restart(node, "--object-store-age=0.001s")
    eventually(lambda: list(bucket.sizes()) == ["v1/not/ours.kvo"])


def test_a_folder_that_fails_is_a_miss_and_a_problem_until_it_is_back(cluster, connect, folder):
    shutil.rmtree(folder.path)
    folder.path.touch()
    node = start(cluster, folder)
    engine = Engine(connect(node), 4)
    assert summary(engine.load(pin(engine, 4))) == (4, "ok")
    assert summary(engine.load(new_hashes(4))) == (0, "miss")
    eventually(lambda: node.metric("kvrouterd_object_store_degraded") == 1)
    assert str(folder.path) in problems(node)["object_store"]
    assert "the object store may have" in command("clear", "--model=other", "--node", node.address).output
    own = f"--state-dir={cluster.folder}/doctor", f"--listen={node.listen}", "--transport=tcp", "--tcp-port=0"

    def doctor(flag):
        findings = json.loads(command("doctor", "--json", flag, *own).stdout)
        return [each["level"] for each in findings if each["check"] == "objects"]

    assert doctor(folder.flag) == ["fail"]
    folder.path.unlink()
    # It often runs as root, so a folder that it made would be closed to the node.
    assert doctor(f"{folder.flag}-typo") == ["warn"] and not Path(f"{folder.path}-typo").exists()
    eventually(lambda: stored(node) == 4 and not node.metric("kvrouterd_object_store_degraded"), 60)
    assert doctor(folder.flag) == ["ok"] and [each.name for each in folder.path.iterdir()] == ["v1"]


def test_format_1_opens(cluster, connect, folder):
    """It has an object of each codec, whose pages were `fixture_pages`."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(folder.path, filter="data")
    client = connect(start(cluster, folder, "--object-store-age=99999d"))
    for model, kv in fixture_pages().items():
        reader, hashes = Engine(client, 2, kv[0, 0].size * 4, model), page_hashes(range(32), 16)
        reader.wait_for(hashes)
        assert summary(reader.load(hashes)) == (2, "ok") and np.array_equal(reader.kv, kv)


def fixture_pages():
    noise = np.frombuffer(b"".join(page_hashes(range(512), 1)), np.uint8).reshape(4, 2, -1)
    planes = noise.copy()
    planes[..., 1::2] &= 1
    return {"raw": noise, "zstd": np.resize(noise.ravel()[:101], noise.shape), "zstd-planes": planes}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--object-store=https://user:secret@host/bucket"], "s3://BUCKET/PREFIX"),
        (["--object-store=s3://bucket/../other"], "s3://BUCKET/PREFIX"),
        (["--object-store=s3://bucket/my cache"], "only letters, digits"),
        (["--object-store=file://relative"], "file:///FOLDER"),
        (["--object-store=s3://bucket", "--no-checksums"], "needs checksums"),
        (["--object-store-age=30"], "such as 12h or 30d"),
    ],
)
def test_a_bad_setting_is_named(flags, cause):
    message = str(command("config", "check", "node", *flags).exception)
    assert cause in message and "secret" not in message


@pytest.mark.parametrize("age", ["5s", "90m", "1h", "30d"])
def test_an_age_is_shown_as_it_could_be_given(age):
    assert f" {age} " in command("config", "check", "node", f"--object-store-age={age}").stdout
