"""The shared index against a real server: its keys, lost writes, logins and Sentinels."""

import asyncio
import re
import socket
from collections import Counter
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest
from redis.crc import key_slot

from kvrouterd.router.directory import DirectoryUnavailableError
from kvrouterd.router.redis_directory import RedisDirectory
from kvrouterd.router.redis_pages import sweep_pages
from kvrouterd.router.redis_server import Server
from kvrouterd.router.roster import Member, StaleInventoryError
from kvrouterd.serving.daemon import background_tasks
from kvrouterd.serving.settings.index_url import parse_index_url
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard
from kvrouterd_client._protocol.wire import pack
from tests.router.servers import SERVICE, free_port, stored_pages

KEYS = np.random.default_rng(0).integers(0, 2**64, 5000, np.uint64)
EVERY_HOLDER = 2**52


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    monkeypatch.setattr("kvrouterd.router.redis_clients.TIMEOUT_S", 20)


@asynccontextmanager
async def connected(url, *password_files):
    server = Server(parse_index_url(url), *password_files)
    async with background_tasks(), asyncio.timeout(60):
        try:
            yield server
        finally:
            await server.close()


def run(scenario, url, *password_files):
    async def main():
        async with connected(url, *password_files) as server:
            return await scenario(server)

    return asyncio.run(main())


async def join(server, port=1):
    """Returns the index, and a function that applies a new node's next report."""
    directory = RedisDirectory(server, 60)
    member = Member(router_pb2.Node(address=f"127.0.0.1:{port}", incarnation=1))
    await directory.join(member)

    async def report(**changes):
        request, shard = router_pb2.InventoryRequest(), Shard(0, 0, 1).to_message()
        for kind, keys in changes.items():
            request.changes.add(shard=shard, tier=common_pb2.TIER_HOST, **{kind: pack(keys)})
        await directory.apply(member, request)

    return directory, report


async def ping(server):
    return await server.command("PING")


def test_pages_spread_evenly_over_a_clusters_slots(start):
    async def scenario(server):
        _, report = await join(server)
        await report(added=KEYS)

    run(scenario, f"redis://{(real := start.one()).address}")
    assert stored_pages([real]) == len(KEYS)
    slots = {key_slot(name) for name in real.client.keys("kvrouterd:2:{*}:??")}
    for count in range(2, 17):
        shares = Counter(slot * count // 16384 for slot in slots)
        assert len(shares) == count and set(shares.values()) <= {16 // count, -(-16 // count)}


def test_scripts_touch_only_the_keys_that_they_declare(start):
    async def scenario(server):
        directory, report = await join(server)
        await report(added=KEYS[:100], removed=KEYS[:10])
        await directory.roster()
        await directory.match(KEYS[:100], [100])
        await sweep_pages(server, [], EVERY_HOLDER)
        await server.command("ECHO", "the end")

    real = start.one()
    with socket.create_connection(("127.0.0.1", real.port), 20) as monitor, monitor.makefile("rb") as lines:
        monitor.sendall(b"MONITOR\r\n")
        assert lines.readline() == b"+OK\r\n"
        run(scenario, f"redis://{real.address}")
        declared, used = [], set()
        while b"the end" not in (line := lines.readline()):
            name, *words = re.findall(rb'"((?:[^"\\]|\\.)*)"', line)
            if name == b"EVAL":
                declared = words[2 : 2 + int(words[1])]
            elif b" lua]" in line and words:
                assert words[0] in declared
                used.add(name)
    assert used == {b"GET", b"SET", b"HGET", b"HSET", b"HDEL", b"HGETALL"}
    assert not real.client.keys("kvrouterd:2:{[0-9]*")


@pytest.mark.parametrize("lost", [{"added": KEYS[50:51]}, {"removed": KEYS[:1]}], ids=["added", "removed"])
def test_a_heartbeat_notices_one_lost_write_whatever_others_write(start, lost):
    real = start.one("enable-debug-command local")

    async def scenario(server):
        (_, report), (_, other_report) = await join(server), await join(server, 2)
        await report(added=KEYS[:50])
        await other_report(added=KEYS[:50])
        real.client.save()
        await report(**lost)
        await report()
        real.call("DEBUG", "RELOAD", "NOSAVE")
        await other_report(added=KEYS[:200])
        with pytest.raises(StaleInventoryError, match="lost data"):
            await report()

    run(scenario, f"redis://{real.address}")


def test_a_heartbeat_notices_that_its_pages_were_swept(start):
    """A sweep removes a live holder if a failover has taken the node's record back to before it."""

    async def scenario(server):
        directory, report = await join(server)
        await report(added=KEYS[:50])
        await sweep_pages(server, list((await directory.roster()).holders), EVERY_HOLDER)
        await report()
        await sweep_pages(server, [], EVERY_HOLDER)
        with pytest.raises(StaleInventoryError, match="lost data"):
            await report()

    run(scenario, f"redis://{start.one().address}")


def test_a_write_that_is_sent_twice_counts_once(start, monkeypatch):
    async def scenario(server):
        async def twice(calls, once=server.run):
            await once(calls)
            return await once(calls)

        monkeypatch.setattr(server, "run", twice)
        _, report = await join(server)
        await report(added=KEYS[:50])
        await report(removed=KEYS[:20])

    run(scenario, f"redis://{(real := start.one()).address}")
    assert stored_pages([real]) == 30


@pytest.mark.parametrize("user", ["default", "router"])
def test_a_password_is_rotated_without_a_restart(start, tmp_path, caplog, user):
    real = start.one(password="admin")
    real.call("ACL", "SETUSER", user, "on", "resetpass", ">old secret", "resetkeys", "~kvrouterd:*", "+@all")
    (file := tmp_path / "password").write_text("old secret\n")

    async def scenario(server):
        assert await ping(server)
        real.call("ACL", "SETUSER", user, "resetpass", ">new secret")
        real.call("CLIENT", "KILL", "TYPE", "normal")
        with pytest.raises(DirectoryUnavailableError, match=r"password or user name is missing or wrong$"):
            await ping(server)
        file.write_text("new secret\n")
        _, report = await join(server)
        await report(added=KEYS[:5])

    run(scenario, f"redis://{'router@' * (user == 'router')}{real.address}", file)
    assert stored_pages([real]) == 5
    assert "missing or wrong" in caplog.text and "secret" not in caplog.text


def test_a_server_that_quotes_the_password_is_not_quoted(start, caplog):
    real = start.one('rename-command HELLO ""', 'rename-command AUTH ""')
    with pytest.raises(DirectoryUnavailableError, match="unknown command") as failure:
        run(ping, f"redis://:hunter2@{real.address}")
    assert "hunter2" not in f"{failure.value} {caplog.text}"


def test_several_servers_must_be_a_cluster(start):
    with pytest.raises(DirectoryUnavailableError, match="is in no cluster"):
        run(ping, f"redis://127.0.0.1:{free_port()},{start.one().address}")


def test_an_option_for_one_server_is_refused_for_a_cluster(start):
    real = start.one("cluster-enabled yes", f"cluster-port {free_port()}")
    with pytest.raises(DirectoryUnavailableError, match=r"a cluster refuses.*retry_on_timeout"):
        run(ping, f"redis://{real.address}?retry_on_timeout=true")


def test_sentinels_have_their_own_password_and_a_name_to_match(start, tmp_path):
    primary = start.one(password="data")
    sentinel = start.sentinel(primary, password="watch")
    (file := tmp_path / "password").write_text("watch")
    url = f"redis+sentinel://:data@{sentinel.address},127.0.0.1:{free_port()}"
    run(lambda server: server.command("SET", "key", "value"), f"{url}/{SERVICE}/3", None, file)
    assert list(primary.client.info("keyspace")) == ["db3"]
    with pytest.raises(DirectoryUnavailableError, match="--sentinel-password-file is missing or wrong"):
        run(ping, f"{url}/{SERVICE}")
    with pytest.raises(DirectoryUnavailableError, match="no Sentinel names 'other'"):
        run(ping, f"{url}/other", None, file)


def test_the_latest_failover_wins_while_the_old_primary_still_answers(start, monkeypatch):
    monkeypatch.setattr("kvrouterd.router.redis_server._LOCATE_EVERY_S", 0)
    old, new = start.one(), start.one()
    behind, informed = start.sentinel(old), start.sentinel(new, f"sentinel config-epoch {SERVICE} 1")
    informed.stop()

    async def scenario(server):
        async def port():
            with suppress(DirectoryUnavailableError):
                return (await server.command("INFO", "server"))["tcp_port"]

        assert await port() == old.port
        informed.start()
        while await port() != new.port:
            await asyncio.sleep(0.01)

    run(scenario, f"redis+sentinel://{behind.address},{informed.address}/{SERVICE}")
