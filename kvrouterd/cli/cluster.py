"""A router and nodes as child processes on free loopback ports."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvrouterd.errors import StartupError

_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 10
# Below the kernel's own choices, one of which could take the port before its daemon does.
_ports = cycle(random.sample(range(10_000, 32_768), 22_768))


def start_child(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[str]":
    """The child is out of Ctrl-C's reach, so that its parent stops it in order, and ends with its parent."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kvrouterd.cli.child", module, *arguments],
        text=True,
        start_new_session=True,
        **options,
    )


def free_address() -> str:
    for port in islice(_ports, 1000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"
    raise StartupError("cannot find a free port on 127.0.0.1")


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = _START_TIMEOUT_S) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise StartupError(f"waited {timeout_s:g} s for {what}")
        time.sleep(0.01)


class Daemon:
    process: "subprocess.Popen[str]"

    def __init__(self, folder: Path, role: str, *flags: str) -> None:
        folder.mkdir()
        self.folder = folder
        self.listen, self.http = free_address(), free_address()
        self._arguments = [role, "--listen", self.listen, "--http", self.http, *flags]
        self.start()

    @property
    def address(self) -> str:
        """What a client of this node connects to."""
        return f"unix:{self.folder}/node.sock"

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def start(self, *flags: str) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = start_child("kvrouterd", *self._arguments, *flags, stdout=log, stderr=log)

    def wait_ready(self) -> None:
        wait_until(self._is_ready, f"the {self._arguments[0]} to be ready")

    def stop(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def get(self, path: str) -> str:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(f"http://{self.http}{path}", timeout=5) as response:
            return str(response.read().decode())

    def samples(self, name: str) -> list[tuple[dict[str, str], float]]:
        families = text_string_to_metric_families(self.get("/metrics"))
        return [
            (sample.labels, sample.value)
            for family in families
            for sample in family.samples
            if sample.name == name
        ]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        values = [value for own, value in self.samples(name) if labels.items() <= own.items()]
        if not values:
            raise KeyError(f"no metric {name} with {labels}")
        return sum(values)

    def _is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise StartupError(f"the {self._arguments[0]} exited: {self.log.strip().rpartition(chr(10))[2]}")
        try:
            return bool(self.get("/readyz"))
        except OSError:
            return False


class Cluster:
    """Its daemons start in parallel: call `wait_ready` before using them."""

    def __init__(self, pool_bytes: int = 0) -> None:
        # Containers often have a /dev/shm of 64 MiB.
        in_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > pool_bytes + (16 << 20)
        self.folder = Path(
            tempfile.mkdtemp(prefix=f"kvrouterd-{os.getpid()}-", dir="/dev/shm" if in_memory else None)
        )
        self.daemons: list[Daemon] = []

    def router(self, *flags: str) -> Daemon:
        self.daemons.append(Daemon(self.folder / str(len(self.daemons)), "router", *flags))
        return self.daemons[-1]

    def node(self, pool_bytes: int, router: Daemon | None, *flags: str) -> Daemon:
        folder = self.folder / str(len(self.daemons))
        flags = ("--state-dir", str(folder), "--host-pool", str(pool_bytes), *flags)
        self.daemons.append(Daemon(folder, "node", *(("--router", router.listen) if router else ()), *flags))
        return self.daemons[-1]

    def gateway(self, router: Daemon | None, *flags: str) -> Daemon:
        flags = (*(("--router", router.listen) if router else ()), *flags)
        self.daemons.append(Daemon(self.folder / str(len(self.daemons)), "gateway", *flags))
        return self.daemons[-1]

    def wait_ready(self) -> None:
        for daemon in self.daemons:
            daemon.wait_ready()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for daemon in self.daemons:
                daemon.process.terminate()
            for daemon in self.daemons:
                daemon.stop()
        finally:
            shutil.rmtree(self.folder)
