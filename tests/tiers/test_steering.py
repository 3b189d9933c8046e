"""What an operator changes on a running node, and what survives its restart."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from kvrouterd.cli.calls import UnknownCallError
from kvrouterd.errors import StartupError
from kvrouterd.pools.notes import NotedPin, Notes
from kvrouterd.pools.shrink import shrink_host_pool
from kvrouterd_client import HashRecipe, RouterClient
from kvrouterd_client._protocol.generated.control_pb2 import SetDrainedResponse
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    command,
    eventually,
    new_hashes,
    pool_pages,
    restart,
    summary,
)


def on(node, *arguments):
    return command(*arguments, "--node", node.address)


def test_commands_take_the_name_that_people_use(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    writers = [
        Engine(connect(b), 2, model=model, tenant=tenant)
        for model, tenant in (("org/m@1", ""), ("org/m@2", ""), ("org/m@2", "red"), ("org/m2@1", ""))
    ]
    hashes = [each.publish(2) for each in writers][1]
    # The transformers connector registers digests, and reports the name. Its process may be gone.
    client, model = connect(b), "transformers/llama@weights/settings"
    client.report_engine(
        model=model, recipe=HashRecipe(page_tokens=16, test_hash=b"x"), served_names=["org/t"]
    )
    Engine(client, 1, model=model).publish(1)
    client.close()
    restart(b, signal_number=signal.SIGTERM)
    eventually(lambda: router.metric("kvrouterd_router_pages") == 9)

    pinned = on(a, "pin", "--model=org/m", *(each.hex() for each in hashes))
    assert (pinned.exit_code, pinned.stdout) == (
        0,
        "2 pages pinned\n",
    ) and "matched org/m@2\n" in pinned.stderr
    for arguments in (["clear"], ["lookup", hashes[0].hex()], ["unpin", hashes[0].hex()]):
        unknown = on(a, *arguments, "--model=org/mm")
        assert unknown.exit_code == 1
        assert all(each in unknown.stderr for each in ("org/m@1,", "org/m@2 of --tenant red", "or org/t"))
    assert "no pages in namespace 0123abcd" in on(a, "clear", "--model=org/t", "--namespace=0123abcd").stderr
    assert on(a, "clear", "--model=org/t").stdout == "1 pages dropped\n"
    assert on(a, "clear", "--model=org/m@1", "--tenant=").stdout == "2 pages dropped\n"
    cleared = on(a, "clear", "--model=org/m")
    assert cleared.stdout == "6 pages dropped\n" and "matched org/m@2 of --tenant red" in cleared.stderr
    assert (pool_pages(a, "host"), pool_pages(b, "host")) == (0, 2)


def test_a_drained_node_is_out_of_routing_and_takes_no_pages_until_it_is_resumed(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    engine, other = Engine(connect(a), 4), Engine(connect(b), 4)
    other.wait_for(hashes := engine.publish(4))
    assert on(a, "drain").stdout == "4 pages held by peers\n"
    with RouterClient(router.listen, timeout=20) as routers:
        eventually(lambda: not routers.route("test", hashes, candidates=[a.listen]).node)
        refused = engine.store(new_hashes(4)).result()
        assert summary(refused) == (0, "unavailable") and "drained" in refused.detail
        engine.wait_for(theirs := other.publish(4))
        assert summary(engine.load(theirs, keep=True)) == summary(engine.load(hashes)) == (4, "ok")
        assert other.cache.replicate(theirs, 2).result().status == "unavailable"
        assert "drained" in on(a, "pin", "--model=test", theirs[0].hex()).stderr
        assert pool_pages(a, "host") == 4 and a.metric("kvrouterd_drained") == 1
        assert "it is drained" in command("status", "--node", a.listen, "--interval=200ms").stdout

        assert on(a, "resume").stdout == "the node is back in service\n"
        eventually(lambda: routers.route("test", hashes, candidates=[a.listen]).node == a.listen)
    engine.publish(4)
    assert on(a, "drain", "--keep-serving").exit_code == 0
    assert on(a, "resume").stdout == "the node was not drained\n"


def test_a_quota_changes_while_the_node_runs(cluster, connect):
    node = cluster.node(4 * MIB, None)
    node.wait_ready()
    red, plain = Engine(connect(node), 8, tenant="red"), Engine(connect(node), 8)
    others, old, new = plain.publish(8), red.publish(8), red.publish(4)
    answer = json.loads(on(node, "quota", "red", "256KiB", "--json").stdout)
    assert (answer["used_bytes"], answer["evicted_pages"]) == (4 * PAGE_BYTES, 8)
    assert [red.cache.lookup(old).pages, red.cache.lookup(new).pages, plain.cache.lookup(others).pages] == [
        0,
        4,
        8,
    ]
    assert summary(red.store(new_hashes(8))) == (4, "full")
    assert "no pages on this node" in on(node, "quota", "rde", "384KiB").stderr
    raised = on(node, "quota", "red", "384KiB")
    assert (raised.exit_code, raised.stderr) == (0, "")
    assert summary(red.store(new_hashes(8))) == (6, "full")
    assert on(node, "quota", "red", "none").stdout == "tenant 'red' has no quota\n"
    red.publish(8)
    assert on(node, "quota", "red", "much").exit_code == 2


def test_pins_are_listed_and_survive_a_kill(cluster, connect):
    node = cluster.node(MIB, None)
    node.wait_ready()
    engine = Engine(connect(node), 4, tenant="red")
    kept, dropped = engine.publish(4), engine.publish(2)
    assert summary(engine.cache.pin(kept, 3600)) == (4, "ok") and engine.cache.pin(dropped, 60).result().pages
    assert summary(engine.cache.unpin(dropped)) == (2, "ok")
    assert "test red 4 256.0 KiB" in " ".join(on(node, "pins").stdout.split())
    restart(node)
    (pin,) = json.loads(on(node, "pins", "--json").stdout)
    assert pin["hashes"] == [each.hex() for each in kept] and 3000 < pin["expires_in_seconds"] < 3600
    engine = Engine(connect(node), 4, tenant="red")
    for _ in range(8):
        engine.publish(4)
    assert engine.cache.lookup(kept).pages == 4
    assert on(node, "unpin", "--model=test", "--tenant=red", *pin["hashes"]).stdout == "4 pages unpinned\n"
    assert on(node, "pins").stdout == "0 pages are pinned\n"


def test_a_smaller_pool_keeps_pinned_and_recently_used_pages(cluster, connect):
    node = cluster.node(64 * MIB, None)
    node.wait_ready()
    writer = Engine(connect(node), 4, MIB)
    prompts = [writer.publish(4) for _ in range(14)]
    assert summary(writer.cache.pin(prompts[0], 3600)) == (4, "ok")
    for number in (*range(1, 14), 12, 3, 7):
        assert summary(writer.store(prompts[number])) == (4, "ok")
    restart(node, "--host-pool=16MiB", signal_number=signal.SIGTERM)
    reader = Engine(connect(node), 4, MIB)
    assert [number for number, each in enumerate(prompts) if reader.cache.lookup(each).pages] == [0, 3, 7, 12]
    for number in (0, 3, 7, 12):
        reader.kv[:] = 0
        assert summary(reader.load(prompts[number])) == (4, "ok") and reader.has_pages_of(writer, 4)
    assert node.metric("kvrouterd_pinned_pages") == 4 and "keeps 16 of its 56 pages" in node.log


def test_notes_of_format_1_open_and_others_are_named(tmp_path, caplog):
    shutil.copy(Path(__file__).with_name("notes-1.json"), path := tmp_path / "notes.json")
    notes = Notes(tmp_path)
    assert notes.pins == [NotedPin(bytes(range(32)), [b"page-one", b"page-two"], 1798761600.5)]
    assert notes.names == {"org/m@1": ["chat"]}
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(StartupError, match="format version 2"):
        Notes(tmp_path)
    path.write_text('{"version": 1, "names": {}, "pins": [{"shelf"')
    assert Notes(tmp_path).pins == [] and "damaged" in caplog.text


def test_a_pin_is_noted_before_it_is_answered(cluster, connect):
    node = cluster.node(4 * MIB, None)
    node.wait_ready()
    engine = Engine(connect(node), 8)
    hashes = engine.publish(8)
    for pages in range(1, 8):
        assert summary(engine.cache.pin(hashes, 60)) == (8, "ok")
        assert [each.hashes for each in Notes(node.folder).pins] == [hashes]
        assert summary(engine.cache.unpin(hashes[pages:])) == (8 - pages, "ok")
        assert [each.hashes for each in Notes(node.folder).pins] == [hashes[:pages]]


def test_a_pool_too_small_for_all_pins_keeps_the_longest(cluster, connect):
    node = cluster.node(MIB, None)
    node.wait_ready()
    engine = Engine(connect(node), 4)
    for ttl_s in (600, 3600):
        assert summary(engine.cache.pin(engine.publish(4), ttl_s)) == (4, "ok")
    restart(node, "--host-pool=512KiB")
    (pin,) = json.loads(on(node, "pins", "--json").stdout)
    assert pin["expires_in_seconds"] > 600


def test_the_draft_of_an_interrupted_shrink_is_deleted(tmp_path):
    (draft := tmp_path / "host.new").touch()
    shrink_host_pool(tmp_path / "host.pool", MIB, [])
    assert not draft.exists()


def test_commands_find_the_socket_in_the_nodes_settings(tmp_path, monkeypatch):
    asked = []

    def call_node(node, *_):
        asked.append(node)
        return SetDrainedResponse()

    monkeypatch.setattr("kvrouterd.cli.steering.call_node", call_node)
    (config := tmp_path / "node.toml").write_text(f'[node]\nstate-dir = "{tmp_path}"\n')
    command("resume", "--config", config)
    monkeypatch.setenv("KVROUTERD_SOCKET", f"{tmp_path}/other.sock")
    command("resume", "--config", config)
    command("resume", "--config", config, "--node=127.0.0.1:1")
    assert asked == [f"unix:{tmp_path}/node.sock", f"unix:{tmp_path}/other.sock", "127.0.0.1:1"]


def test_a_released_node_is_said_to_need_exact_names(cluster, connect, monkeypatch):
    def lacks_the_call(*_):
        raise UnknownCallError("Method not found!")

    monkeypatch.setattr("kvrouterd.cli.models.call_node", lacks_the_call)
    node = cluster.node(MIB, None)
    node.wait_ready()
    Engine(connect(node), 2, model="org/m@1").publish(2)
    assert "only the exact name" in on(node, "clear", "--model=org/m").stderr
    assert on(node, "clear", "--model=org/m@1").stdout == "2 pages dropped\n"
