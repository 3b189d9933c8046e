"""What the kernel says of RDMA devices and registrations, and helpers for loads over them."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from kvrouterd.transport.rdma import rdma_ports
from kvrouterd_client._copy.plan import CopyPlan
from tests.support import MIB, claimed, eventually, frozen, new_hashes, summary

POOL_BYTES = 96 * MIB
# An emulated CPU is tens of times slower than a real one.
TIMEOUT_S = 60
PORTS = [port for port, state in rdma_ports().items() if state == "ACTIVE"]


def received_packets(port):
    device, number = port.split(":")
    folder = Path("/sys/class/infiniband", device, "ports", number)
    soft_roce = folder / "hw_counters/rcvd_pkts"
    return int((soft_roce if soft_roce.exists() else folder / "counters/port_rcv_packets").read_text())


def pinned_bytes(node):
    return int(re.search(r"VmPin:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]) << 10


def registrations(node):
    """The size of each, by its device and number. The kernel does not give a number out again soon."""
    rdma = shutil.which("rdma", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    listing = subprocess.check_output([rdma, "-j", "resource", "show", "mr"], timeout=TIMEOUT_S)
    return {
        (each["ifname"], each["mrn"]): each["mrlen"]
        for each in json.loads(listing)
        if each.get("pid") == node.process.pid
    }


def publish(writer, reader, pages, scattered=False):
    hashes = new_hashes(pages)
    order = np.random.default_rng(0).permutation(pages) if scattered else np.arange(pages)
    stored = writer.cache.store([hashes[page] for page in order], order, timeout=TIMEOUT_S)
    assert summary(stored) == (pages, "ok")
    reader.wait_for(hashes)
    return hashes


def start_load(reader, hashes, **options):
    reader.kv[:] = 0
    return reader.load(hashes, timeout=TIMEOUT_S, keep=False, **options)


def check_load(writer, reader, hashes, **options):
    result = start_load(reader, hashes, **options).result()
    assert summary(result) == (len(hashes), "ok"), result.detail
    assert reader.has_pages_of(writer, len(hashes))


@contextmanager
def before_the_first_copy(action):
    """A load goes no further than its window until then, so a longer one is in its middle on any device."""
    actions = [action]
    run = CopyPlan.run

    def act_and_run(*arguments, **options):
        if actions:
            actions.pop()()
        return run(*arguments, **options)

    with patch.object(CopyPlan, "run", act_and_run):
        yield
    assert not actions


@contextmanager
def pulls_waiting_at(source, node, reader, hashes):
    """Gives a load whose pulls have been sent to a frozen source. It answers them once the block ends."""
    eventually(lambda: claimed(node) == 0)
    with frozen(source.process):
        load = start_load(reader, hashes)
        eventually(lambda: claimed(node))
        yield load
