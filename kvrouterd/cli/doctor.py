"""`kvrouterd doctor`: whether a node with these settings would work here, and reach its fleet."""

import asyncio
import json
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click
import grpc

from kvrouterd.cli import machine
from kvrouterd.cli.daemons import prepare
from kvrouterd.cli.fleet import (
    TIMEOUT_S,
    Report,
    ask_node,
    clients_by_kernel,
    name_processes,
    plain,
    survey,
)
from kvrouterd.cli.machine import Finding
from kvrouterd.cli.options import examples, gateways_option, json_option, setting_options
from kvrouterd.cli.problems import SLOW_KERNEL_FIXES, refusals
from kvrouterd.errors import StartupError
from kvrouterd.node.memory.memory import DRAINED
from kvrouterd.node.peers import protocol
from kvrouterd.node.peers.transports import Transports
from kvrouterd.pools.objects import OBJECT_STORE_FIX, check_installed
from kvrouterd.pools.topology import describe_devices
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.servers import tcp_listener
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.serving.streams import STREAM_ERRORS, StreamError, describe, open_channel
from kvrouterd.transport.interface import frame
from kvrouterd.transport.memlock import MemlockError
from kvrouterd.transport.tcp.endpoint import TcpEndpoint
from kvrouterd.transport.ucx import NO_NETWORK_FIX, Transport, is_rdma
from kvrouterd.transport.worker import is_tcp
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from kvrouterd_client._protocol.wire import join_hashes

_PEERS_AT_ONCE = 16
_SUGGEST_TCP = "Without RDMA, --transport tcp is faster, needs one port, and can be encrypted."
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command(epilog=examples("doctor", "doctor --config /etc/kvrouterd/kvrouterd.toml --json"))
@gateways_option
@json_option
@setting_options(NodeSettings)
def doctor(gateways: Sequence[Address], as_json: bool, **flags: Any) -> None:
    """Check this machine, and its way to routers and peers, and the gateways.

    Give it the node's settings, and run it as the node's user. It exits with 1 if a check fails.
    """
    findings = asyncio.run(_examine(prepare(NodeSettings, "node", flags)[0], gateways))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings]))
    else:
        for each in findings:
            level = click.style(each.level.ljust(4), _COLOURS[each.level])
            click.echo(f"{level}  {each.check:9}  {printable(each.what)}")
            if each.fix:
                click.echo(f"{'':17}{printable(each.fix)}")
    sys.exit(any(finding.level == "fail" for finding in findings))


async def _examine(settings: NodeSettings, gateways: Sequence[Address] = ()) -> list[Finding]:
    root = Path("/")
    findings = [
        *machine.check_memory(settings, root),
        *machine.check_folders(settings),
        machine.check_gpu(root, wanted=bool(settings.gpu_pool_bytes)),
        _check_own_kernel(),
        listening := _check_socket(settings.socket),
    ]
    # A node whose socket was deleted still answers at its address.
    node = await ask_node(str(settings.listen.local), configured=True)
    if listening.level == "ok":
        findings += _check_client_kernels(node)
    elif not any(each["kind"] == "state_deleted" for each in node.get("problems", ())):
        node = {}
    said = {finding.what for finding in findings}
    findings += (
        Finding("node", "warn" if each["kind"] == "file_mode" else "fail", each["what"], each["fix"])
        for each in node.get("problems", ())
        if each["what"] not in said
    )
    if settings.object_store_url:
        findings.append(await _check_object_store(settings.object_store_url))
    if node.get("drained"):
        findings.append(Finding("node", "warn", DRAINED, "It is also out of routing."))
    fleet = await survey(settings.routers, [settings.listen.local] if node else [], gateways)
    routers = fleet["routers"]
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
            findings += (Finding("router", "warn", what, fix) for _, what, fix in refusals(each))
    if not routers:
        findings.append(
            Finding(
                "router",
                "warn",
                "there is none, so the node is a local cache",
                "Give --router to share pages.",
            )
        )
    findings += (finding for each in fleet["gateways"] for finding in _check_gateway(each))
    with ExitStack() as stack:

        async def start_ucx() -> Transport:
            return stack.enter_context(
                closing(Transport(settings.listen.is_loopback, settings.memory_pools_bytes))
            )

        uses_tcp = settings.transport == "tcp"
        transports = Transports(1, start_ucx if settings.may_use_ucx else None, prefers_tcp=uses_tcp)
        if uses_tcp:
            first = [_check_tcp_port(settings, is_running=bool(node))]
        else:
            try:
                first = _check_ucx(settings, await transports.ucx(), root)
            except MemlockError as error:
                return [machine.check_memlock(error.needed_bytes), *findings]
            except StartupError as error:
                fix = "Unset the UCX_* variables, and add them back one at a time."
                return [Finding("ucx", "fail", str(error), fix), *findings]
        devices = plain(describe_devices(transports.nics, settings.gpu_pool_bytes))
        first += machine.check_placement(settings, devices, node.get("host_pool_numa_nodes", []))
        turns = asyncio.Semaphore(_PEERS_AT_ONCE)

        async def check(address: str) -> Finding:
            async with turns:
                return await _check_peer(address, transports, settings)

        peers = sorted({address for router in routers for address in router["nodes"]})
        return [*first, *findings, *await asyncio.gather(*map(check, peers))]


def _check_tcp_port(settings: NodeSettings, is_running: bool) -> Finding:
    if not is_running:
        try:
            tcp_listener(settings.listen.host, settings.tcp_port).close()
        except StartupError as error:
            return Finding("transport", "fail", str(error), "Free that port, or choose another.")
    return Finding("transport", "ok", f"the kernel's TCP, on port {settings.tcp_port or 'any'}")


async def _check_object_store(url: str) -> Finding:
    """Writes, reads and deletes a small object. It makes no folder, since the node's user must own those."""
    try:
        check_installed()
        from kvrouterd.pools.objects.bucket import Bucket, BucketError

        bucket, name = Bucket(url), f"doctor-{secrets.token_hex(8)}"
    except StartupError as error:
        return Finding("objects", "fail", str(error), OBJECT_STORE_FIX)
    try:
        async with asyncio.timeout(2 * TIMEOUT_S):
            if bucket.folder and not await asyncio.to_thread(os.path.lexists, bucket.folder):
                what = f"the object store's folder {bucket.folder} does not exist, and a node will create it"
                return Finding("objects", "warn", what, "If it is on a shared file system, mount that first.")
            await bucket.list("doctor")
            await bucket.write(name, b"kvrouterd")
            await bucket.read(name, 0, 1)
            await bucket.delete(name)
    except (BucketError, TimeoutError) as error:
        cause = str(error) or f"{url} did not answer in {2 * TIMEOUT_S:g} s"
        return Finding("objects", "fail", f"the object store is failing: {cause}", OBJECT_STORE_FIX)
    return Finding("objects", "ok", f"the object store {url} lists, writes, reads and deletes")


def _check_gateway(gateway: Report) -> list[Finding]:
    """Its problems only warn, since the node works without it."""
    address = gateway["address"]
    if gateway["error"]:
        fix = "Check that it runs, the firewall, and the token or certificates."
        return [Finding("gateway", "fail", f"{address}: {gateway['error']}", fix)]
    return [
        Finding("gateway", "warn", f"{address}: {each['what']}", each["fix"]) for each in gateway["problems"]
    ] or [Finding("gateway", "ok", f"{address} routes by cache to {gateway['healthy_engines']} engine(s)")]


def _check_ucx(settings: NodeSettings, transport: Transport, root: Path) -> list[Finding]:
    modules = "with" if transport.has_infiniband_modules else "without"
    what = f"{transport.version}, {modules} InfiniBand modules: {', '.join(transport.resources)}"
    has_only_tcp = not (settings.require_rdma or any(map(is_rdma, transport.resources)))
    return [
        Finding("ucx", "fail", transport.network_failure, NO_NETWORK_FIX)
        if transport.network_failure
        else Finding("ucx", "ok", what, _SUGGEST_TCP if has_only_tcp else ""),
        machine.check_rdma(settings, transport, root),
        machine.check_memlock(transport.memlock_bytes),
        *([_check_ucx_cuda(transport)] if settings.needs_cuda else []),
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


async def _check_peer(address: str, transports: Transports, settings: NodeSettings) -> Finding:
    """Pulls a page that does not exist. The owner still sends an empty message, which proves the path."""
    fixes = ["Check its --advertise, the firewall, and the token or certificates"]
    try:
        where = Address.parse(address)
        async with asyncio.timeout(2 * TIMEOUT_S), open_channel(where) as channel:
            link = await transports.dial(channel, where.host, None, False, fixes.append)
            with closing(link.endpoint) as endpoint:
                arrivals: asyncio.Queue[str | None] = asyncio.Queue()
                pull = peer_pb2.Pull(
                    hashes=join_hashes([bytes(8)]), message_pages=[1], first_tag=secrets.randbits(63)
                )
                buffers = [protocol.frame_buffer(1), memoryview(bytearray(1))]
                endpoint.receive(buffers, pull.first_tag, arrivals.put_nowait)
                endpoint.send([frame(pull)], link.pull_tag, lambda _: None)
                if cause := await arrivals.get():
                    raise StreamError(cause)
                chosen = endpoint.transports
    except (*STREAM_ERRORS, TimeoutError) as error:
        # A refusal has its own cause.
        is_refusal = isinstance(error, ValueError) or (
            isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.INVALID_ARGUMENT
        )
        return Finding(
            "peer",
            "fail",
            f"{address}: {describe(error)}",
            "" if is_refusal or not fixes[-1] else f"{fixes[-1]}.",
        )
    if settings.transport == "tcp" and not isinstance(endpoint, TcpEndpoint):
        return Finding(
            "peer", "warn", f"{address} answers over UCX, {chosen}", "Give it --transport tcp too."
        )
    if is_tcp(chosen) and (settings.require_rdma or any(map(is_rdma, (await transports.ucx()).resources))):
        return Finding(
            "peer",
            "fail" if settings.require_rdma else "warn",
            f"{address} falls back to {chosen}",
            "Fix the rdma finding at both ends.",
        )
    return Finding("peer", "ok", f"{address} answers over {chosen}")
