"""`kvrouterd demo`: engine B answers a prompt from the pages that engine A computed."""

import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrouterd.cli.cluster import Cluster, Daemon, start_child, wait_until
from kvrouterd.errors import StartupError

_console = Console(highlight=False, markup=False, soft_wrap=True)


class _Engine:
    def __init__(self, cleanup: ExitStack, order: str, model: str | None) -> None:
        self._log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        arguments, pipe = [order] if model is None else [order, model], subprocess.PIPE
        with _uninterrupted():
            self._process = start_child(
                "kvrouterd.cli.demo_engine", *arguments, stdin=pipe, stdout=pipe, stderr=self._log
            )
            cleanup.enter_context(self._process)
            cleanup.callback(self._process.kill)

    def reply(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            cause = self._log.read().strip().rpartition("\n")[2]
            raise StartupError(f"an engine exited with status {self._process.wait()}: {cause}")
        return dict(json.loads(line))

    def run(self, node: Daemon) -> dict[str, Any]:
        print(node.address, file=self._process.stdin, flush=True)
        return self.reply()

    def leave(self) -> None:
        self._process.communicate()


def run_demo(model: str | None) -> int:
    """Returns the exit status: 0 only if B reused A's pages and gave the same output."""
    _on_signals(_interrupt)
    with ExitStack() as cleanup:
        with _stage(f"Fetching and loading {model}"):
            engine_a = _Engine(cleanup, "first", model)
            ready = engine_a.reply()
        if "unavailable" in ready:
            _console.print(f"The model is unavailable: {ready['unavailable']}", style="yellow")
            _console.print("Running the same cluster on generated pages.", style="yellow")
            model, engine_a = None, _Engine(cleanup, "first", None)
            ready = engine_a.reply()
        with _stage("Starting a router, two nodes and engine B"):
            engine_b = _Engine(cleanup, "second", model)
            pool_bytes = 2 * ready["kv_bytes"]
            with _uninterrupted():
                cluster = cleanup.enter_context(Cluster(2 * pool_bytes))
                router = cluster.router()
                node_a, node_b = cluster.node(pool_bytes, router), cluster.node(pool_bytes, router)
            cluster.wait_ready()
            if cause := engine_b.reply().get("unavailable"):
                raise StartupError(f"engine B could not load the model: {cause}")
        with _stage("Engine A answers cold and stores its KV" if model else "Engine A stores its pages"):
            cold = engine_a.run(node_a)
            engine_a.leave()
            wait_until(lambda: router.metric("kvrouterd_router_pages") >= cold["stored_pages"], "the router")
        with _stage("Engine B answers from A's pages" if model else "Engine B loads A's pages"):
            warm = engine_b.run(node_b)
            warm["kernel"] = _kernels(node_b)
        _on_signals(signal.SIG_IGN)  # Only cleaning up is left.
        return report(cold, warm, *_traffic(node_b))


def report(cold: dict[str, Any], warm: dict[str, Any], moved_bytes: float, transports: str) -> int:
    identical, from_model = cold["output"] == warm["output"], "text" in cold
    table = Table(show_header=False, box=None, padding=(0, 2))
    if from_model:
        table.add_row("First token, cold", f"{cold['seconds']:.2f} s")
        sooner = cold["seconds"] / warm["seconds"]
        table.add_row(
            "First token, peer reuse", f"{warm['seconds']:.2f} s ({sooner:.1f}x sooner)", style="bold"
        )
    else:
        table.add_row("Load from the peer", f"{1000 * warm['seconds']:.0f} ms", style="bold")
    table.add_row("Tokens reused", f"{warm['reused_tokens']:,} of {warm['prompt_tokens']:,}")
    table.add_row("Bytes moved", f"{moved_bytes / 1e6:,.1f} MB")
    table.add_row("Transport", f"UCX {transports}" if "/" in transports else transports or "none")
    if kernel := warm.get("kernel"):
        table.add_row("Copy kernel", "numpy, the slow fallback" if kernel == "numpy" else f"native, {kernel}")
    if from_model:
        table.add_row("Answer", Text(" ".join(warm["text"].split())))
    verdict = Text("yes", "green") if identical else Text("NO", "bold red")
    table.add_row("Tokens identical" if from_model else "Bytes identical", verdict)
    _console.line()
    _console.print(table, soft_wrap=False)
    if not moved_bytes:
        _console.print("Engine B got nothing from its peer.", style="bold red")
    return 0 if identical and moved_bytes else 1


def _traffic(node: Daemon) -> tuple[float, str]:
    transports = ", ".join(labels["transport"] for labels, _ in node.samples("kvrouterd_peer_transports"))
    return node.metric("kvrouterd_transfer_bytes_total", op="remote_deliver"), transports


def _kernels(node: Daemon) -> str:
    return ", ".join(
        labels["kernel"] for labels, clients in node.samples("kvrouterd_client_kernels") if clients
    )


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    _on_signals(signal.SIG_IGN)  # A second Ctrl-C must not cut the clean-up short.
    raise KeyboardInterrupt


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until what is being started is also set to be cleaned up."""
    pending: list[object] = []
    _on_signals(lambda number, _: pending.append(number))
    try:
        yield
    finally:
        _on_signals(_interrupt)
    if pending:
        _interrupt()


@contextmanager
def _stage(title: str) -> Iterator[None]:
    started_s = time.monotonic()
    with _console.status(Text(title)):
        yield
    _console.print(f"{time.monotonic() - started_s:5.1f} s  {title}")
