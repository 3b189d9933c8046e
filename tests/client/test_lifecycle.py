import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvrouterd_client import Client
from tests.support import MIB, Engine, eventually, frozen, kill, new_hashes, summary


def test_transfers_can_be_polled_and_awaited(connect, fleet):
    writer, reader = Engine(connect(fleet.a), 8), Engine(connect(fleet.a), 8)
    hashes = new_hashes(8)
    eventually(writer.store(hashes).done)

    async def use():
        return await asyncio.gather(reader.cache.start_lookup(hashes), reader.load(hashes))

    assert [summary(result) for result in asyncio.run(use())] == [(8, "ok"), (8, "ok")]
    assert reader.has_pages_of(writer, 8)


def test_cancelling_the_awaiting_task_cancels_the_transfer(connect, fleet):
    reader = Engine(connect(fleet.a), 1)

    async def abandon(load):
        await asyncio.gather(asyncio.wait_for(load, 0.01), return_exceptions=True)

    with frozen(fleet.a.process):
        load = reader.load(new_hashes(1), timeout=60)
        asyncio.run(abandon(load))
        assert summary(load) == (0, "cancelled")


def test_empty_requests_succeed(connect, fleet):
    cache = Engine(connect(fleet.a), 1).cache
    assert {summary(cache.store([], [])), summary(cache.load([], [])), summary(cache.lookup([]))} == {
        (0, "ok")
    }


def test_threads_share_a_client(connect, fleet):
    client_a, client_b = connect(fleet.a), connect(fleet.b)

    def work(pages):
        writer, reader = Engine(client_a, pages), Engine(client_b, pages)
        hashes = writer.publish(pages)
        reader.wait_for(hashes)
        return summary(reader.load(hashes, keep=False)) == (pages, "ok") and reader.has_pages_of(
            writer, pages
        )

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(1, 41)))


def test_a_transfer_keeps_its_client_alive_and_nothing_else_does(fleet):
    threads = set(threading.enumerate())
    store = Engine(Client(fleet.a.address), 4).store(new_hashes(4))
    gc.collect()
    assert summary(store) == (4, "ok")
    del store

    def collected():
        gc.collect()
        return set(threading.enumerate()) <= threads

    eventually(collected)


def test_a_frozen_node_cannot_outlast_a_deadline_or_write_late(connect, fleet):
    client = connect(fleet.a)
    writer, reader = Engine(client, 4), Engine(client, 4)
    hashes, untouched = writer.publish(4), reader.kv.copy()
    with frozen(fleet.a.process):
        assert summary(reader.load(hashes, timeout=0.05)) == (0, "timeout")
        assert summary(writer.store(new_hashes(4), timeout=0.05)) == (0, "timeout")
        assert summary(reader.cache.lookup(hashes, timeout=0.05)) == (0, "timeout")
        cancelled = reader.load(hashes)
        cancelled.cancel()
        assert summary(cancelled) == (0, "cancelled")
    assert summary(Engine(client, 4).load(hashes)) == (4, "ok")
    assert np.array_equal(reader.kv, untouched)


def test_close_ends_what_is_in_flight(connect, fleet):
    client = connect(fleet.a)
    reader = Engine(client, 1)
    with frozen(fleet.a.process):
        load = reader.load(new_hashes(1), timeout=60)
        client.close()
        assert load.done()
    assert summary(load) == (0, "cancelled")
    assert summary(reader.load(new_hashes(1))) == (0, "unavailable")


def test_a_client_outlives_its_node(connect, cluster):
    node = cluster.node(MIB, None)
    engine = Engine(connect(node), 4)
    node.wait_ready()
    hashes = engine.publish(4)
    assert Path("/proc/self/maps").read_text().count(str(node.folder)) == 1
    kill(node)
    assert summary(engine.load(hashes)) == (0, "unavailable")
    eventually(lambda: str(node.folder) not in Path("/proc/self/maps").read_text())
    node.start("--start-empty")
    node.wait_ready()
    assert summary(engine.load(hashes)) == (0, "miss")
    assert summary(engine.store(hashes)) == summary(engine.load(hashes)) == (4, "ok")


def test_stores_work_after_the_main_thread_has_returned(fleet):
    program = f"""
import threading
from kvrouterd_client import Client
from tests.support import Engine
engine = Engine(Client({fleet.a.address!r}), 2)
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(engine.publish(2))))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "2\n"


def test_a_socket_path_is_not_a_uri(cluster):
    path = cluster.folder / "a?b#c%41 d"
    cluster.node(MIB, None, "--socket", str(path)).wait_ready()
    with Client(f"unix:{path}") as client:
        assert Engine(client, 1).publish(1)
