"""A released client or node works beside today's. The release comes from the repository's history."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from kvrouterd_client import page_hashes
from tests.serving.test_security import share
from tests.support import MIB, eventually, summary

pytestmark = pytest.mark.packaging
RELEASE = "207f2b0"

RELEASED_CLIENT = """
import sys, numpy, kvrouterd_client
assert kvrouterd_client.__file__.startswith(sys.argv[2])
kv = numpy.zeros((8, 96, 1 << 16), numpy.uint8)
with kvrouterd_client.Client(sys.argv[1]) as client:
    cache = client.register(model="m", page_tokens=1, layers=list(kv))
    for salt, transfer in ((b"new", cache.load), (b"old", cache.store)):
        assert transfer(kvrouterd_client.page_hashes(range(96), 1, salt), range(96), 60).result().pages == 96
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.mark.parametrize(("layerwise", "transport"), [(False, "ucx"), (True, "ucx"), (False, "tcp")])
@pytest.mark.parametrize("released_node", ["todays client's", "released client's"])
def test_pages_go_there_and_back(cluster, connect, release, released_node, layerwise, transport):
    """Today's client stores on one node. The released one loads that through the other, and stores it."""
    as_released = {"PYTHONPATH": f"{release}:{release}/client"}
    router = cluster.router()
    with mock.patch.dict(os.environ, as_released):
        old = cluster.node(128 * MIB, router)
    new = cluster.node(128 * MIB, router, f"--transport={transport}", "--tcp-port=0")
    cluster.wait_ready()
    assert new.samples("kvrouterd_client_kernels") and not old.samples("kvrouterd_client_kernels")
    ours, theirs = (old, new) if released_node == "todays client's" else (new, old)

    kv = np.random.default_rng(0).integers(0, 256, (8, 2 * 96, 1 << 16), np.uint8)
    cache = connect(ours).register(model="m", page_tokens=1, layers=list(kv))
    assert summary(cache.store(page_hashes(range(96), 1, b"new"), range(96))) == (96, "ok")
    eventually(lambda: router.metric("kvrouterd_router_pages") == 96)
    command = [sys.executable, "-P", "-c", RELEASED_CLIENT, theirs.address, release]
    subprocess.run(command, env=os.environ | as_released, check=True)
    hashes = page_hashes(range(96), 1, b"old")
    eventually(lambda: cache.lookup(hashes).pages == 96)
    assert summary(cache.load(hashes, range(96, 192), 60, layerwise=layerwise)) == (96, "ok")
    assert np.array_equal(kv[:, :96], kv[:, 96:])


def test_todays_nodes_use_a_released_router(cluster, connect, release):
    with mock.patch.dict(os.environ, PYTHONPATH=f"{release}:{release}/client"):
        router = cluster.router()
    a, b = (cluster.node(MIB, router) for _ in "ab")
    cluster.wait_ready()
    assert "TCP on port" not in router.log
    share(connect, a, b)
