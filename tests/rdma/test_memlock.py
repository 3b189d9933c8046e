"""The memlock limit, for a user who is not root."""

import json
import re
import resource
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rdma.unprivileged import Unprivileged
from tests.rdma.verbs import PORTS, TIMEOUT_S, check_load, pinned_bytes, publish, pulls_waiting_at
from tests.support import MIB, Engine, claimed, eventually, frozen, summary

pytestmark = pytest.mark.rdma
POOL_BYTES = 128 * MIB


@pytest.fixture
def start_node(cluster, monkeypatch):
    def start(memlock_bytes, router=None, *flags):
        def start_child(_, *arguments, stdout, **__):
            return Unprivileged(arguments, Path(stdout.name).parent, memlock_bytes)

        with monkeypatch.context() as patch:
            patch.setattr("kvrouterd.cli.cluster.start_child", start_child)
            return cluster.node(POOL_BYTES, router, *flags)

    return start


def refusal(node):
    """The figure that it asks for."""
    assert node.process.wait(TIMEOUT_S) == 1
    assert not (node.folder / "host.pool").exists()
    last_line = node.log.splitlines()[-1]
    assert "LimitMEMLOCK=infinity" in last_line, node.log
    return int(re.search(r"RDMA pins up to (\d+) bytes", last_line)[1])


def doctors_finding(cluster, memlock_bytes):
    folder = cluster.folder / f"doctor-{memlock_bytes}"
    folder.mkdir()
    arguments = ["doctor", "--json", "--state-dir", str(folder), "--host-pool", str(POOL_BYTES)]
    exit_code = Unprivileged(arguments, folder, memlock_bytes).wait(TIMEOUT_S)
    (line,) = (line for line in (folder / "log").read_text().splitlines() if line.startswith("[{"))
    (finding,) = (each for each in json.loads(line) if each["check"] == "memlock")
    return exit_code, finding["level"], int(re.search(r"up to (\d+) bytes", finding["what"])[1])


def test_a_low_limit_is_refused_with_the_figure_that_doctor_gives(cluster, start_node):
    # The defaults of old and new distributions, and one that covers the pool but not the workers.
    (needed_bytes,) = {refusal(start_node(limit)) for limit in (64 << 10, 8 * MIB, 176 * MIB)}
    assert refusal(start_node(needed_bytes - 4096, None, "--require-rdma")) == needed_bytes
    assert doctors_finding(cluster, 176 * MIB) == (1, "fail", needed_bytes)
    assert doctors_finding(cluster, needed_bytes) == (0, "ok", needed_bytes)


def test_each_device_counts_the_pool_again(start_node, monkeypatch):
    if len({port.partition(":")[0] for port in PORTS[:2]}) < 2:
        pytest.skip("needs two RDMA devices")
    one = refusal(start_node(8 * MIB))
    monkeypatch.setenv("UCX_NET_DEVICES", ",".join(PORTS[:2]))
    two = refusal(start_node(8 * MIB))
    assert two == 2 * one
    node = start_node(two)
    node.wait_ready()
    assert 2 * POOL_BYTES < pinned_bytes(node) < two


def break_a_link(source, node, writer, reader):
    hashes = publish(writer, reader, 64, scattered=True)
    with ExitStack() as freeze:
        with pulls_waiting_at(source, node, reader, hashes) as load:
            freeze.enter_context(frozen(node.process))
        eventually(lambda: claimed(source))
        eventually(lambda: claimed(source) == 0)
    assert reader.has_pages_of(writer, summary(load)[0])
    check_load(writer, reader, hashes)


def test_the_figure_is_enough_and_a_limit_lowered_later_wedges_nothing(cluster, connect, start_node):
    needed_bytes = refusal(start_node(8 * MIB))
    router = cluster.router()
    source, node = nodes = [start_node(needed_bytes, router, "--require-rdma") for _ in "ab"]
    for daemon in (router, *nodes):
        daemon.wait_ready()
    writer, reader = (Engine(connect(each), 64) for each in nodes)
    check_load(writer, reader, publish(writer, reader, 64, scattered=True))
    break_a_link(source, node, writer, reader)
    assert all(POOL_BYTES < pinned_bytes(each) < needed_bytes for each in nodes)
    # Now there is no room for another worker, so the spares are used up, and then the old ones serve.
    for each in nodes:
        resource.prlimit(each.process.pid, resource.RLIMIT_MEMLOCK, (pinned_bytes(each) + 16 * MIB,) * 2)
    for _ in range(3):
        break_a_link(source, node, writer, reader)
    for each in nodes:
        each.stop()
        assert each.process.poll() == 0
        assert "ibv_reg_mr" not in each.log
