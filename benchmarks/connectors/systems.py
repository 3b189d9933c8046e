"""The systems that ../vllm_first_token.py compares: real vLLM engines, each with its connector's daemon."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from kvrouterd.cli.cluster import Cluster, free_address, wait_until
from tests.engines import vllm_support as vllm

POOL_BYTES = 1 << 30
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PEERS = Path(os.environ.get("KVROUTERD_PEERS", Path.home() / ".cache/kvrouterd-peers"))
# Between processes of one machine, UCX would otherwise use shared memory.
UCX_OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# Tuned as in ../peers/with_mooncake.py.
MOONCAKE_OVER_TCP = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(1 << 20),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}


@dataclass
class Setup:
    """What all systems have in common."""

    folder: Path
    model: str
    vllm_version: str
    page_tokens: int

    @property
    def vllm_environment(self) -> Path:
        return CACHE / f"kvrouterd-engines/vllm-{self.vllm_version}/venv"

    @property
    def lmcache_environment(self) -> Path:
        return PEERS / f"lmcache-vllm-{self.vllm_version}"

    def engine(self, environment: Path, connector: dict | None, **variables: str) -> vllm.Server:
        flags = "--block-size", str(self.page_tokens)
        with mock.patch.dict(os.environ, variables, KVROUTERD_TEST_VLLM=str(environment)):
            return vllm.Server(self.folder, self.model, connector, *flags, threads=2, in_process=True)


@dataclass
class System:
    engine: vllm.Server
    peer: vllm.Server | None = None
    """An engine with a daemon of its own, as on another machine."""
    wait_for_daemons: Callable[[], None] = lambda: None

    def wait_ready(self) -> None:
        for engine in filter(None, (self.engine, self.peer)):
            engine.wait_ready()
        self.wait_for_daemons()


@contextmanager
def no_connector(setup: Setup) -> Iterator[System]:
    with setup.engine(setup.vllm_environment, None) as engine:
        yield System(engine)


@contextmanager
def kvrouterd(setup: Setup, transport: str) -> Iterator[System]:
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(2 * POOL_BYTES))
        with mock.patch.dict(os.environ, UCX_OVER_TCP):
            router = cluster.router()
            nodes = [cluster.node(POOL_BYTES, router, "--transport", transport) for _ in range(2)]
        engine, peer = (
            stack.enter_context(setup.engine(setup.vllm_environment, vllm.connector(node))) for node in nodes
        )
        yield System(engine, peer, cluster.wait_ready)


@contextmanager
def lmcache(setup: Setup, mode: str) -> Iterator[System]:
    """Two servers that find each other through a coordinator, and load from each other over TCP."""
    if not (setup.lmcache_environment / ".installed").exists():
        raise SystemExit(f"LMCache is not installed: run benchmarks/connectors/setup.sh {setup.vllm_version}")
    variables = {
        "LMCACHE_MP_TRANSFER_MODE": mode,
        "LMCACHE_TRACK_USAGE": "false",
        "LMCACHE_LOG_LEVEL": "WARNING",
    }
    with ExitStack() as stack:
        coordinator = _free_port()
        arguments = "coordinator", "--host", "127.0.0.1", "--port", coordinator
        stack.enter_context(_lmcache_daemon(setup, variables, *arguments))
        servers = [stack.enter_context(_lmcache_server(setup, variables, coordinator)) for _ in range(2)]
        engine, peer = (
            stack.enter_context(
                setup.engine(setup.lmcache_environment, _lmcache_connector(port), **variables)
            )
            for port, _ in servers
        )
        for each in (engine, peer):
            stack.callback(_unlink_shared_kv, each)
        yield System(
            engine,
            peer,
            lambda: wait_until(lambda: all(has_peer() for _, has_peer in servers), "LMCache's peers", 120),
        )


def _unlink_shared_kv(engine: vllm.Server) -> None:
    """The server-driven mode moves an engine's KV into shared memory, and leaves it there on exit."""
    for path in Path("/dev/shm").glob("lmcache_kv_*"):
        with suppress(ProcessLookupError):
            if os.getpgid(int(path.name.split("_")[2])) == engine.process.pid:
                path.unlink()


def _lmcache_connector(port: str) -> dict:
    return {
        "kv_connector": "LMCacheMPConnector",
        # Without this, vLLM falls back to an older copy of its own if the import fails.
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": int(port),
            "lmcache.mp.eager_prefetch": True,
        },
    }


@contextmanager
def _lmcache_server(
    setup: Setup, variables: dict[str, str], coordinator: str
) -> Iterator[tuple[str, Callable[[], bool]]]:
    """Yields its port, and a function that tells whether it has found its peer."""
    port, http = _free_port(), _free_port()
    pool = f"lmcache_l1_pool_{os.getpid()}_{port}"
    arguments = (
        *("server", "--host", "127.0.0.1", "--port", port, "--http-port", http),
        *("--supported-transfer-mode", variables["LMCACHE_MP_TRANSFER_MODE"], "--shm-name", pool),
        *("--l1-size-gb", str(POOL_BYTES / (1 << 30)), "--no-l1-use-lazy", "--l1-align-bytes", "65536"),
        *("--eviction-policy", "LRU", "--max-workers", "4", "--disable-observability"),
        *("--coordinator-url", f"http://127.0.0.1:{coordinator}", "--coordinator-advertise-ip", "127.0.0.1"),
        # With NIXL, the default, each server has a thread that spins and would take a core from the engines.
        *("--p2p-advertise-url", free_address(), "--p2p-transfer-engine", "mooncake_te"),
    )

    def has_peer() -> bool:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), without_proxy.open(f"http://127.0.0.1:{http}/status", timeout=5) as response:
            return bool(json.load(response).get("p2p_peer_count"))
        return False

    try:
        with _lmcache_daemon(setup, variables | MOONCAKE_OVER_TCP, *arguments):
            yield port, has_peer
    finally:
        Path("/dev/shm", pool).unlink(missing_ok=True)


@contextmanager
def _lmcache_daemon(setup: Setup, variables: dict[str, str], *arguments: str) -> Iterator[None]:
    port = arguments[arguments.index("--port") + 1]
    with (setup.folder / f"lmcache-{port}.log").open("w") as log:
        process = subprocess.Popen(
            [setup.lmcache_environment / "bin/lmcache", *arguments],
            env=vllm.environment(threads=2) | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _free_port() -> str:
    return free_address().rpartition(":")[2]


SYSTEMS = {
    "none": no_connector,
    "kvrouterd": lambda setup: kvrouterd(setup, "ucx"),
    "kvrouterd-tcp": lambda setup: kvrouterd(setup, "tcp"),
    "lmcache-engine-driven": lambda setup: lmcache(setup, "engine_driven"),
    "lmcache-server-driven": lambda setup: lmcache(setup, "lmcache_driven"),
}
