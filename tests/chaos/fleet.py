"""The processes of a chaos run, and what can be measured of them from outside."""

import json
import os
import subprocess
import threading
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

import grpc

from kvrouterd.cli.cluster import start_child
from kvrouterd_client._protocol.generated import peer_pb2, peer_pb2_grpc, router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import join_hashes, pack
from tests.faults.network import HostedDaemon
from tests.gateway.calls import chat
from tests.gateway.simulated import SimulatedEngine

POOL, DISK = "40MiB", "32MiB"
KINDS = ["mapped", "direct", "mapped", "direct", "mapped", "streamed", "mapped", "mapped"]


class EngineProcess:
    def __init__(self, node, kind, started_s, report, large_model):
        self.node, self._report, self.freezes = node, report, []
        address = "127.0.0.1:7412" if kind == "streamed" else node.address
        self._arguments = [address, kind, str(started_s), str(report), str(large_model)]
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


class Chats:
    """Requests in text through the gateway. Its engines stay up, so each must be answered."""

    def __init__(self, gateway):
        self.outcomes, self._gateway, self._stopping = Counter(), gateway, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        random = Random(0)
        while not self._stopping.wait(0.2):
            try:
                reply = chat(
                    self._gateway, f"chat {random.randrange(40)} " * 60, *["more"] * random.randrange(5)
                )
                self.outcomes[f"{reply.status} by {reply.route.get('reason')}"] += 1
            except OSError as error:
                self.outcomes[repr(error)] += 1


class Fleet:
    """Two routers, a gateway, and four nodes with two engines each. Two nodes have a disk pool."""

    def __init__(self, cluster, network, folder):
        self.routers = [
            HostedDaemon(cluster, host, "router", "--node-expiry", "4s") for host in network.hosts[:2]
        ]
        flags = [f"--router={router.listen}" for router in self.routers]
        self.gateway = HostedDaemon(cluster, network.hosts[6], "gateway", *flags)
        flags += ["--host-pool", POOL, "--client-listen", "127.0.0.1:7412"]
        # The gateway's engines are in the test's own process and on its host, which suffers no fault.
        self.servers = [SimulatedEngine(address=f"10.77.0.1:{port}") for port in (8000, 8001)]
        own_flags = [[f"--disk-pool={folder}/disk-{number}={DISK}"] * (not number % 2) for number in range(4)]
        for number, server in enumerate(self.servers):
            own_flags[number].append(f"--engine-url={server.url}")
        self.nodes = [
            HostedDaemon(cluster, host, "node", *flags, *own)
            for host, own in zip(network.hosts[2:6], own_flags, strict=True)
        ]
        self.daemons, self.started_s, self.extra_prompts = cluster.daemons, time.monotonic(), []
        cluster.wait_ready()
        for server, node in zip(self.servers, self.nodes, strict=False):
            server.connect(node)
        self.engines = [
            EngineProcess(
                self.nodes[number // 2],
                kind,
                self.started_s,
                folder / f"engine-{number}.json",
                number % 3 % 2,
            )
            for number, kind in enumerate(KINDS)
        ]
        # These suffer everything but a kill, so that a leak would have the whole run to show.
        self.survivors = {
            "router": self.routers[0],
            "gateway": self.gateway,
            "node with a disk": self.nodes[0],
            "node": self.nodes[3],
            "direct client": self.engines[3],
            "client": self.engines[4],
        }
        self._numbers = count(-1, -1)

    def new_prompt(self):
        self.extra_prompts.append(next(self._numbers))
        return self.extra_prompts[-1]

    def differences(self, prompts):
        """Where the routers' index is not exactly what the nodes hold. A prompt is a spec and its hashes."""
        queries = [
            peer_pb2.SurveyQuery(namespace=spec.namespace, hashes=join_hashes(each)) for spec, each in prompts
        ]
        truth = set()
        for node in self.nodes:
            request = peer_pb2.SurveyRequest(queries=queries)
            held = _pages(node, peer_pb2_grpc.PeerServiceStub, "Survey", request)
            truth |= {(node.listen, *page) for _, *page in held}
            if len(held) != (pages := node.metric("kvrouterd_pool_pages")):
                yield f"{node.listen} announces {pages} pages and has {len(held)}"
        request = router_pb2.LocateRequest(
            queries=[{"keys": pack(spec.router_keys(each))} for spec, each in prompts]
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
