"""The processes of a chaos run, and what can be measured of them from outside."""

import json
import os
import subprocess
import time
from itertools import count
from pathlib import Path

import grpc

from kvrouterd.cli.cluster import start_child
from kvrouterd_client._protocol.generated import peer_pb2, peer_pb2_grpc, router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import join_hashes, pack
from tests.faults.network import HostedDaemon

POOL, DISK = "40MiB", "32MiB"
KINDS = ["mapped", "direct", "mapped", "direct", "mapped", "streamed", "mapped", "mapped"]


class EngineProcess:
    def __init__(self, node, kind, started_s, report):
        self.node, self._report, self.freezes = node, report, []
        address = "127.0.0.1:7412" if kind == "streamed" else node.address
        self._arguments = [address, kind, str(started_s), str(report)]
        report.touch()
        self.start()

    def start(self):
        with self.node.host.entered(), self._report.with_suffix(".log").open("a") as log:
            self.process = start_child(
                "tests.chaos.engine", *self._arguments, stdin=subprocess.PIPE, stderr=log
            )

    def rest(self):
        self.process.stdin.write("rest\n")
        self.process.stdin.flush()

    @property
    def log(self):
        return self._report.with_suffix(".log").read_text()

    def news(self, kind):
        lines = self._report.read_text().split("\n")[:-1]
        return [json.loads(line)[kind] for line in lines if line.startswith(f'{{"{kind}"')]

    def lateness_s(self):
        """Of each call that ended past its deadline while this process was not frozen."""
        return [
            (late_s, name)
            for name, started_s, ended_s, late_s in self.news("late")
            if not any(start_s < ended_s and started_s < end_s for start_s, end_s in self.freezes)
        ]


class Fleet:
    """Two routers, four nodes of which two have a disk pool, and two engines on each node."""

    def __init__(self, cluster, network, folder):
        self.routers = [
            HostedDaemon(cluster, host, "router", "--node-expiry", "4s") for host in network.hosts[:2]
        ]
        flags = [f"--router={router.listen}" for router in self.routers]
        flags += ["--host-pool", POOL, "--client-listen", "127.0.0.1:7412"]
        self.nodes = [
            HostedDaemon(
                cluster, host, "node", *flags, *[f"--disk-pool={folder}/{host.ip}={DISK}"] * (not number % 2)
            )
            for number, host in enumerate(network.hosts[2:])
        ]
        self.daemons, self.started_s, self.extra_prompts = cluster.daemons, time.monotonic(), []
        cluster.wait_ready()
        self.engines = [
            EngineProcess(self.nodes[number // 2], kind, self.started_s, folder / f"engine-{number}.json")
            for number, kind in enumerate(KINDS)
        ]
        # These suffer everything but a kill, so that a leak would have the whole run to show.
        self.survivors = {
            "router": self.routers[0],
            "node with a disk": self.nodes[0],
            "node": self.nodes[3],
            "direct client": self.engines[3],
            "client": self.engines[4],
        }
        self._numbers = count(-1, -1)

    def new_prompt(self):
        self.extra_prompts.append(next(self._numbers))
        return self.extra_prompts[-1]

    def differences(self, spec, prompts):
        """Where the routers' index is not exactly what the nodes hold."""
        queries = [
            peer_pb2.SurveyQuery(namespace=spec.namespace, hashes=join_hashes(each)) for each in prompts
        ]
        truth = set()
        for node in self.nodes:
            request = peer_pb2.SurveyRequest(queries=queries)
            held = _pages(node, peer_pb2_grpc.PeerServiceStub, "Survey", request)
            truth |= {(node.listen, *page) for _, *page in held}
            if len(held) != (pages := node.metric("kvrouterd_pool_pages")):
                yield f"{node.listen} announces {pages} pages and has {len(held)}"
        request = router_pb2.LocateRequest(
            queries=[{"keys": pack(spec.router_keys(each))} for each in prompts]
        )
        for router in self.routers:
            if wrong := truth ^ _pages(router, router_pb2_grpc.RouterServiceStub, "Locate", request):
                yield f"{router.listen} is wrong about {len(wrong)} of {len(truth)} pages"
            if router.metric("kvrouterd_router_pages") != len({tuple(page) for _, *page in truth}):
                yield f"{router.listen} has pages of no node"


def _pages(daemon, stub, method, request):
    with grpc.insecure_channel(daemon.listen, [("grpc.enable_http_proxy", 0)]) as channel:
        (response,) = getattr(stub(channel), method)(iter([request]), timeout=20)
    return {
        (holding.node.address, prompt, page)
        for prompt, answer in enumerate(response.answers)
        for holding in answer.holdings
        for start, end in zip(holding.runs[::2], holding.runs[1::2], strict=True)
        for page in range(start, end)
    }


def private_mib(process):
    """Resident memory, without the pool, libraries or files."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def pool_mappings(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("host.pool")
