"""`kvrouterd doctor`: whether a node with these settings would work here, and reach its fleet."""

import asyncio
import json
import secrets
import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from kvrouterd.cli import machine
from kvrouterd.cli.daemons import prepare
from kvrouterd.cli.fleet import (
    SLOW_KERNEL_FIXES,
    TIMEOUT_S,
    Report,
    ask_node,
    ask_router,
    clients_by_kernel,
    name_processes,
    plain,
)
from kvrouterd.cli.machine import Finding
from kvrouterd.cli.options import examples, json_option, setting_options
from kvrouterd.errors import StartupError
from kvrouterd.node.peers import protocol
from kvrouterd.pools.topology import describe_devices
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.serving.streams import STREAM_ERRORS, StreamError, describe, open_channel, read
from kvrouterd.transport.memlock import MemlockError
from kvrouterd.transport.ucx import Transport, is_rdma
from kvrouterd.transport.worker import is_tcp
from kvrouterd_client._protocol.generated import peer_pb2, peer_pb2_grpc
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from kvrouterd_client._protocol.wire import join_hashes

_PEERS_AT_ONCE = 16
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command(epilog=examples("doctor", "doctor --config /etc/kvrouterd/kvrouterd.toml --json"))
@json_option
@setting_options(NodeSettings)
def doctor(as_json: bool, **flags: Any) -> None:
    """Check this machine, and its way to routers and peers.

    Give it the node's settings, and run it as the node's user. It exits with 1 if a check fails.
    """
    findings = asyncio.run(_examine(prepare(NodeSettings, "node", flags)[0]))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings]))
    else:
        for each in findings:
            level = click.style(each.level.ljust(4), _COLOURS[each.level])
            click.echo(f"{level}  {each.check:9}  {printable(each.what)}")
            if each.fix:
                click.echo(f"{'':17}{each.fix}")
    sys.exit(any(finding.level == "fail" for finding in findings))


async def _examine(settings: NodeSettings) -> list[Finding]:
    root = Path("/")
    findings = [
        *machine.check_memory(settings, root),
        machine.check_gpu(root, wanted=bool(settings.gpu_pool_bytes)),
        _check_own_kernel(),
        listening := _check_socket(settings.socket),
    ]
    node: Report = {}
    if listening.level == "ok":
        node = await ask_node(str(settings.listen.local), configured=True)
        findings += _check_client_kernels(node)
    routers = await asyncio.gather(*map(ask_router, settings.routers))
    for each in routers:
        if each["error"]:
            findings.append(
                Finding(
                    "router",
                    "fail",
                    f"{each['address']}: {each['error']}",
                    "Check that it runs, its --listen, the firewall, and the token or certificates.",
                )
            )
        else:
            findings.append(Finding("router", "ok", f"{each['address']} knows {len(each['nodes'])} node(s)"))
    if not routers:
        findings.append(
            Finding(
                "router",
                "warn",
                "there is none, so the node is a local cache",
                "Give --router to share pages.",
            )
        )
    try:
        transport = Transport(settings.listen.is_loopback, settings.memory_pools_bytes)
    except MemlockError as error:
        return [machine.check_memlock(error.needed_bytes), *findings]
    except StartupError as error:
        return [
            Finding("ucx", "fail", str(error), "Unset the UCX_* variables, and add them back one at a time."),
            *findings,
        ]
    with closing(transport):
        turns = asyncio.Semaphore(_PEERS_AT_ONCE)

        async def check(address: str) -> Finding:
            async with turns:
                return await _check_peer(address, transport, settings.require_rdma)

        modules = "with" if transport.has_infiniband_modules else "without"
        peers = sorted({address for router in routers for address in router["nodes"]})
        devices = plain(describe_devices(transport.nics, settings.gpu_pool_bytes))
        return [
            Finding(
                "ucx",
                "ok",
                f"{transport.version}, {modules} InfiniBand modules: {', '.join(transport.resources)}",
            ),
            machine.check_rdma(settings, transport, root),
            machine.check_memlock(transport.memlock_bytes),
            *machine.check_placement(settings, devices, node.get("host_pool_numa_nodes", [])),
            *([_check_ucx_cuda(transport)] if settings.needs_cuda else []),
            *findings,
            *await asyncio.gather(*map(check, peers)),
        ]


def _check_own_kernel() -> Finding:
    if INSTRUCTION_SETS:
        return Finding("kernel", "ok", f"this install has the native kernel, for {INSTRUCTION_SETS[0]}")
    return Finding("kernel", "warn", "this install has no native kernel", SLOW_KERNEL_FIXES["numpy"])


def _check_client_kernels(node: Report) -> list[Finding]:
    if node["error"]:
        what = f"cannot ask node {node['address']} for its clients' kernels: {node['error']}"
        return [
            Finding("kernel", "warn", what, "Give doctor the node's --listen, and its token or certificates.")
        ]
    return [
        Finding(
            "kernel",
            "warn" if kernel in SLOW_KERNEL_FIXES else "ok",
            f"{len(process_ids)} client(s) of another release do not name their kernel"
            if kernel == "unknown"
            else f"{len(process_ids)} client(s) copy with {kernel}: process {name_processes(process_ids)}",
            SLOW_KERNEL_FIXES.get(kernel, ""),
        )
        for kernel, process_ids in clients_by_kernel(node).items()
    ]


def _check_ucx_cuda(transport: Transport) -> Finding:
    try:
        transport.require_cuda()
    except StartupError as error:
        what, _, fix = str(error).rpartition(": ")
        return Finding("gpu", "fail", what, f"{fix[0].upper()}{fix[1:]}.")
    return Finding("gpu", "ok", "UCX can reach CUDA memory")


def _check_socket(path: Path) -> Finding:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(TIMEOUT_S)
            probe.connect(str(path))
    except PermissionError:
        return Finding(
            "socket",
            "fail",
            f"this user may not open {path}",
            "Run engines as the node's user, or in its group with --file-mode 660.",
        )
    except OSError as error:
        return Finding(
            "socket",
            "warn",
            f"no node listens at {path}: {error.strerror or error}",
            "Start it, or check --state-dir.",
        )
    return Finding("socket", "ok", f"a node listens at {path}")


async def _check_peer(address: str, transport: Transport, require_rdma: bool) -> Finding:
    """Pulls a page that does not exist. The owner still sends an empty message, which proves the UCX path."""
    fix = "Check its --advertise, the firewall, and the token or certificates."
    try:
        async with asyncio.timeout(2 * TIMEOUT_S), open_channel(Address.parse(address)) as channel:
            call = peer_pb2_grpc.PeerServiceStub(channel).Link()
            worker = transport.receiver
            ours = protocol.greeting(1, worker)
            ours.takes_long_segments = transport.has_long_segments
            await call.write(peer_pb2.LinkRequest(greeting=ours))
            theirs = (await read(call)).greeting
            fix = (
                "gRPC works, but UCX does not: check UCX_NET_DEVICES, and open UCX_TCP_PORT_RANGE both ways."
            )
            with closing(protocol.connect(worker, theirs)) as endpoint:
                arrivals: asyncio.Queue[str | None] = asyncio.Queue()
                pull = peer_pb2.Pull(
                    hashes=join_hashes([bytes(8)]), message_pages=[1], first_tag=secrets.randbits(63)
                )
                buffers = [protocol.frame_buffer(1), memoryview(bytearray(1))]
                endpoint.receive(buffers, pull.first_tag, arrivals.put_nowait)
                endpoint.send([protocol.frame(pull)], theirs.pull_tag, lambda _: None)
                if cause := await arrivals.get():
                    raise StreamError(cause)
                chosen = endpoint.transports
    except (*STREAM_ERRORS, TimeoutError) as error:
        return Finding("peer", "fail", f"{address}: {describe(error)}", fix)
    if is_tcp(chosen) and (require_rdma or any(map(is_rdma, transport.resources))):
        return Finding(
            "peer",
            "fail" if require_rdma else "warn",
            f"{address} falls back to {chosen}",
            "Fix the rdma finding at both ends.",
        )
    return Finding("peer", "ok", f"{address} answers over {chosen}")
