"""Released clients and nodes work beside those that trace."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from kvrouterd_client import continue_trace, page_hashes
from kvrouterd_client._protocol import tracing
from tests.packaging.test_release import RELEASED_CLIENT, release  # noqa: F401
from tests.support import MIB, eventually, summary
from tests.tracing.collector import Collector, Trace

pytestmark = pytest.mark.packaging


@pytest.mark.parametrize("is_reader_released", [False, True])
def test_a_traced_load_takes_pages_from_a_released_client(cluster, connect, release, is_reader_released):  # noqa: F811
    as_released = {"PYTHONPATH": f"{release}:{release}/client"}
    router = cluster.router()
    with mock.patch.dict(os.environ, as_released):
        old = cluster.node(128 * MIB, router)
    kv = np.random.default_rng(0).integers(0, 256, (8, 2 * 96, 1 << 16), np.uint8)
    with Collector() as collector, mock.patch.dict(os.environ, collector.variables()):
        try:
            new = cluster.node(128 * MIB, router)
            cluster.wait_ready()
            ours, theirs = (old, new) if is_reader_released else (new, old)
            cache = connect(ours).register(model="m", page_tokens=1, layers=list(kv))
            assert summary(cache.store(page_hashes(range(96), 1, b"new"), range(96))) == (96, "ok")
            eventually(lambda: router.metric("kvrouterd_router_pages") == 96)
            command = [sys.executable, "-P", "-c", RELEASED_CLIENT, theirs.address, release]
            subprocess.run(command, env=os.environ | as_released, check=True)
            hashes, trace = page_hashes(range(96), 1, b"old"), Trace(collector)
            eventually(lambda: cache.lookup(hashes).pages == 96)
            with continue_trace(trace.headers):
                assert summary(cache.load(hashes, range(96, 192), 60)) == (96, "ok")
            assert np.array_equal(kv[:, :96], kv[:, 96:])
            assert trace.one("client.load").attributes["pages"] == 96
            if not is_reader_released:
                assert trace.wait_for("client.load", "node.load", "node.source.peer", "node.wire")
        finally:
            tracing.stop()
