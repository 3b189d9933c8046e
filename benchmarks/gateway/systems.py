"""Starts one router in front of fresh engines, all on loopback."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from engines import PAGE_BYTES

from kvrouterd.cli.cluster import Cluster, free_address, wait_until

# Taken out, since the daemons warn of a variable that is not a setting.
_PEERS = Path(os.environ.pop("KVROUTERD_PEERS", Path.home() / ".cache/kvrouterd-peers")) / "routers/bin"
# A node holds this many times what its engine does.
_NODE_SHARE = 4
_COMMANDS = {
    "vllm-router": "vllm-router --worker-startup-check-interval 1",
    "smg": "smg launch --worker-startup-check-interval 1 --backend vllm --disable-tokenizer-autoload",
}


class System(NamedTuple):
    """`router` is "round-robin", "vllm-router", "smg" or "gateway"."""

    router: str
    flags: str = ""
    shares: bool = False


class Running(NamedTuple):
    """Callers take `addresses` in turn. Only round-robin has several, and it has no process."""

    addresses: list[str]
    router_pids: list[int]
    # kvrouterd's router and nodes.
    daemon_pids: list[int]


@contextmanager
def running(system, engine_count, specification):
    specification = specification._replace(shares=system.shares)
    addresses = [free_address() for _ in range(engine_count)]
    pool_bytes = _NODE_SHARE * specification.cache_pages * PAGE_BYTES if system.shares else 1 << 20
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(engine_count * pool_bytes))
        places = [(address, "", "") for address in addresses]
        if system.router == "gateway" or system.shares:
            router, places = _start_nodes(cluster, addresses, pool_bytes)
        daemon_pids = [daemon.process.pid for daemon in cluster.daemons]
        stack.enter_context(_engines(specification, places))
        if system.router == "round-robin":
            yield Running(addresses, [], daemon_pids)
        elif system.router == "gateway":
            gateway = stack.enter_context(_gateway(cluster, router, system, engine_count))
            yield Running([gateway.listen], [gateway.process.pid], daemon_pids)
        else:
            address, pid = stack.enter_context(_peer(system, addresses))
            yield Running([address], [pid], daemon_pids)


def cpu_s(pids):
    """Of all their threads, by each process's CPU-time clock."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _start_nodes(cluster, addresses, pool_bytes):
    router = cluster.router()
    places = []
    for address in addresses:
        events = f"tcp://{free_address()}"
        node = cluster.node(pool_bytes, router, f"--engine-url=http://{address}", f"--engine-events={events}")
        places.append((address, node.address, events))
    cluster.wait_ready()
    return router, places


@contextmanager
def _engines(specification, places):
    command = [sys.executable, Path(__file__).with_name("engines.py"), json.dumps([specification, places])]
    with _process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise SystemExit("the engines did not start")
        yield


@contextmanager
def _gateway(cluster, router, system, engine_count):
    gateway = cluster.gateway(router, *system.flags.split())
    gateway.wait_ready()

    def is_probed():
        probes = gateway.metric("kvrouterd_gateway_checks_total", check="probe", outcome="right")
        return probes >= engine_count and not gateway.metric("kvrouterd_gateway_problems")

    wait_until(is_probed, "the gateway's probes")
    yield gateway
    if gateway.metric("kvrouterd_gateway_fallbacks_total") or gateway.metric("kvrouterd_gateway_problems"):
        causes = gateway.samples("kvrouterd_gateway_fallbacks_total")
        print(f"The gateway did not always route by its index: {causes}\n{gateway.log}", file=sys.stderr)


@contextmanager
def _peer(system, engine_addresses):
    program, *flags = f"{_COMMANDS[system.router]} {system.flags}".split()
    if not (_PEERS / program).exists():
        raise SystemExit(f"there is no {_PEERS / program}: run benchmarks/gateway/setup.sh")
    address = free_address()
    flags += ["--policy", "cache_aware", "--log-level", "error", "--host", "127.0.0.1"]
    flags += ["--port", address.split(":")[1], "--prometheus-host", "127.0.0.1"]
    flags += ["--prometheus-port", free_address().split(":")[1]]
    flags += ["--worker-urls", *(f"http://{each}" for each in engine_addresses)]
    with _process([_PEERS / program, *flags], stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: _healthy_workers(address) == len(engine_addresses), f"{program}'s workers")
        yield address, process.pid


def _healthy_workers(address):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), without_proxy.open(f"http://{address}/workers", timeout=5) as response:
        return sum(each["is_healthy"] for each in json.load(response)["workers"])
    return 0


@contextmanager
def _process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()
