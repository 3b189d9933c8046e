"""`kvrouterd bench`: what a model's KV costs to move between two nodes."""

import asyncio
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import click
import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvrouterd.cli.bench_tensors import DeviceTensors, HostTensors
from kvrouterd.cli.calls import call_node
from kvrouterd.cli.cluster import Cluster, wait_until
from kvrouterd.cli.fleet import ask_node
from kvrouterd.cli.options import credential_options, examples, json_option
from kvrouterd.serving.address import Address
from kvrouterd.serving.hints import write_hint
from kvrouterd.serving.security import policy
from kvrouterd_client import Client, Credentials, Result, page_hashes
from kvrouterd_client._protocol.endpoint import DEFAULT_ADDRESS
from kvrouterd_client._protocol.generated import common_pb2, control_pb2
from kvrouterd_client._protocol.wire import join_hashes

_TIMEOUT_S = 120
_SMALL_CALLS = 100


class Preset(NamedTuple):
    """The KV of one whole model, in 16 bits."""

    layers: int
    parts: int
    part_bytes_per_token: int
    page_tokens: int


PRESETS = {
    "qwen3-0.6b": Preset(28, 2, 8 * 128 * 2, 16),
    "llama-3.1-8b": Preset(32, 2, 8 * 128 * 2, 16),
    "qwen3-32b": Preset(64, 2, 8 * 128 * 2, 64),
    "llama-3.1-70b": Preset(80, 2, 8 * 128 * 2, 16),
    "deepseek-v3": Preset(61, 1, 576 * 2, 64),
}


@click.command(
    epilog=examples("bench", "bench --device cuda", "bench --peer 10.0.0.6:7410 --model qwen3-32b --json")
)
@click.option(
    "--model", default="qwen3-0.6b", type=click.Choice(list(PRESETS)), help="Sets the pages' shape."
)
@click.option("--tokens", default=4096, type=click.IntRange(64, 1 << 20), help="The prefix to move.")
@click.option(
    "--repeats", default=5, type=click.IntRange(1, 1000), help="Each figure is the median of this many."
)
@click.option("--device", default="cpu", metavar="cpu|cuda[:N]", help="Where the engine's tensors are.")
@click.option("--peer", type=Address.parse, metavar="HOST:PORT", help="The source, as it advertises itself.")
@click.option(
    "--node",
    metavar="unix:PATH",
    help="With --peer: the reader, on this machine.  [default: the usual socket]",
)
@json_option
@credential_options
def bench(
    model: str,
    tokens: int,
    repeats: int,
    peer: Address | None,
    node: str | None,
    as_json: bool,
    device: str = "cpu",
) -> None:
    """Measure loads from a peer through this machine's node, or else between two nodes that it starts.

    It stores random pages on both nodes, which evicts others if a pool is full, and removes them at the end.
    """
    if node and not peer:
        raise click.UsageError("--node needs --peer")
    if not peer:
        _forget_credentials()
    preset, errors = PRESETS[model], Console(stderr=True)
    shape = (
        preset.layers,
        preset.parts,
        tokens // preset.page_tokens,
        preset.page_tokens * preset.part_bytes_per_token,
    )
    size_bytes = int(np.prod(shape))
    if (2 if peer else 4.5) * size_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
        raise click.UsageError(
            f"{size_bytes} bytes of KV need more memory than this machine has: lower --tokens"
        )
    tensors = HostTensors(shape) if device == "cpu" else DeviceTensors(shape, device)
    with (
        Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress,
        _nodes(node, peer, size_bytes) as (reader, source),
    ):
        task = progress.add_task(f"{model}, {size_bytes / 1e6:,.0f} MB", total=7 * repeats)
        report = {
            "model": model,
            "tokens": shape[2] * preset.page_tokens,
            "bytes": size_bytes,
            "device": device,
        }
        report |= _Run(reader, source, tensors, repeats, lambda: progress.advance(task)).measure()
    if as_json:
        click.echo(json.dumps(report))
    else:
        Console().print(_table(report))


def _forget_credentials() -> None:
    """The nodes that it starts are on loopback, with their defaults."""
    policy.credentials = Credentials()
    for name in [name for name in os.environ if name.startswith(("KVROUTERD_TLS", "KVROUTERD_TOKEN"))]:
        del os.environ[name]


@contextmanager
def _nodes(node: str | None, peer: Address | None, size_bytes: int) -> Iterator[tuple[str, str]]:
    if peer:
        yield node or DEFAULT_ADDRESS, str(peer)
        return
    pool_bytes = size_bytes + (128 << 20)
    with Cluster(2 * pool_bytes) as cluster:
        reader, source = cluster.node(pool_bytes, None), cluster.node(pool_bytes, None)
        cluster.wait_ready()
        yield reader.address, source.listen


class _Run:
    """The peer prefetches the pages and hints name it, so this needs no router, and nothing run there."""

    def __init__(
        self,
        reader: str,
        source: str,
        tensors: HostTensors | DeviceTensors,
        repeats: int,
        advance: Callable[[], None],
    ) -> None:
        self._reader, self._source, self._repeats, self._advance = reader, source, repeats, advance
        self._model = f"kvrouterd-bench-{os.urandom(8).hex()}"
        self._tensors = tensors
        self._pages = tensors.stored.shape[2]
        self._slots = np.random.default_rng().permutation(self._pages)
        self._hashes = page_hashes(range(self._pages), 1)

    def measure(self) -> dict[str, Any]:
        with ExitStack() as stack:
            for node in (self._reader, self._source):
                self._clear(node)
                stack.callback(self._clear, node)
            try:
                client = stack.enter_context(Client(self._reader))
            except ValueError as error:
                raise click.UsageError(str(error)) from None
            writer, self._cache = (
                client.register(model=self._model, page_tokens=1, layers=[tuple(layer) for layer in kv])
                for kv in (self._tensors.stored, self._tensors.loaded)
            )
            self._wait_for_pinning(client)

            def store() -> float:
                self._clear(self._reader)
                return self._timed(
                    "store", lambda: writer.store(self._hashes, self._slots, _TIMEOUT_S).result()
                )

            store_s, local_s = self._median(store), self._median(self._load)
            plain_s = self._median(self._tensors.time_plain_copy)
            self._hand_to_peer()
            hint = self._hint(self._source)
            self._load(hint)  # Sets the link up.
            remote_s = self._median(lambda: self._load(hint))
            first_layer_s = self._median(lambda: self._load(hint, layerwise=True))
            one = self._hint(self._source, 1)
            page_s = self._small(
                lambda: self._cache.load(self._hashes[:1], [0], keep=False, hint=one).result()
            )
            lookup_s = self._small(lambda: self._cache.lookup(self._hashes, hint=hint))
        size_gb = self._tensors.stored.nbytes / 1e9
        return {
            "kernel": ", ".join(sorted(self._cache._layout.kernel_names)),
            "plain_copy_gb_per_s": size_gb / plain_s,
            "store_gb_per_s": size_gb / store_s,
            "local_gb_per_s": size_gb / local_s,
            "local_share_of_plain_copy": plain_s / local_s,
            "remote_gb_per_s": size_gb / remote_s,
            "remote_ms": 1000 * remote_s,
            "first_layer_ms": 1000 * first_layer_s,
            "one_page_ms": 1000 * page_s,
            "lookup_ms": 1000 * lookup_s,
            "transport": self._transport,
        }

    def _wait_for_pinning(self, client: Client) -> None:
        """Until the pool is pinned in the background, a GPU's copies go through staging."""
        if pools := client._connection.latest_session.pools:
            wait_until(lambda: not pools.is_pinning, "the host pool to be pinned", _TIMEOUT_S)

    def _hand_to_peer(self) -> None:
        here = call_node(
            self._reader, "ListShelves", control_pb2.ListShelvesRequest(model=self._model), _TIMEOUT_S
        )
        there = call_node(self._source, "ListShelves", control_pb2.ListShelvesRequest(model=self._model), 10)
        if here.address == there.address:
            raise click.UsageError("--peer names the reader's own node")
        pages = control_pb2.Pages(
            hashes=join_hashes(self._hashes), shelves=here.shelves, hint_json=self._hint(here.address)
        )
        outcome = call_node(
            self._source, "Prefetch", control_pb2.PrefetchRequest(pages=pages), _TIMEOUT_S
        ).outcome
        if outcome.pages < self._pages:
            raise click.ClickException(
                f"{self._source} could not fetch the pages from {here.address}: {outcome.detail}"
                + (". Lower --tokens" if outcome.status == common_pb2.STATUS_FULL else "")
            )
        self._transport = asyncio.run(_transport(self._source, here.address))
        self._clear(self._reader)

    def _load(self, hint: str | None = None, layerwise: bool = False) -> float:
        """Seconds to the end, or to the first layer of a layer-wise load."""
        self._tensors.clear_loaded()
        started_s = time.perf_counter()
        load = self._cache.load(self._hashes, self._slots, _TIMEOUT_S, False, layerwise, hint=hint)
        load.wait_layer(0 if layerwise else len(self._tensors.loaded) - 1)
        elapsed_s = time.perf_counter() - started_s
        self._timed("load", load.result)
        if not self._tensors.are_equal():
            raise click.ClickException("the bytes that were loaded differ from those that were stored")
        return elapsed_s

    def _timed(self, what: str, call: Callable[[], Result]) -> float:
        started_s, result = time.perf_counter(), call()
        if result.status != "ok":
            raise click.ClickException(
                f"a {what} stopped after {result.pages} pages: {result.status}: {result.detail}"
                + (". Lower --tokens" if result.status == "full" else "")
            )
        return time.perf_counter() - started_s

    def _small(self, call: Callable[[], Result]) -> float:
        return self._median(lambda: statistics.median(self._timed("call", call) for _ in range(_SMALL_CALLS)))

    def _median(self, once: Callable[[], float]) -> float:
        times = []
        for _ in range(self._repeats):
            times.append(once())
            self._advance()
        return statistics.median(times)

    def _hint(self, source: str, pages: int | None = None) -> str:
        return write_hint(source, self._hashes[:pages])

    def _clear(self, node: str) -> None:
        call_node(node, "Clear", control_pb2.ClearRequest(model=self._model, this_node_only=True), 10)


async def _transport(node: str, peer: str) -> str:
    if (status := await ask_node(node, configured=True))["error"]:
        raise click.ClickException(f"node {node}: {status['error']}")
    return next((link["transport"] for link in status["peers"] if link["address"] == peer), "unknown")


def _table(report: dict[str, Any]) -> Table:
    table = Table(
        "measure",
        "median",
        title="{model}, {tokens:,} tokens, over {transport}".format(**report),
        min_width=52,
    )
    for measure, form in (
        ("kernel", "{kernel}, on {device}"),
        ("plain copy of as many bytes", "{plain_copy_gb_per_s:.2f} GB/s"),
        ("store", "{store_gb_per_s:.2f} GB/s"),
        ("load from this node", "{local_gb_per_s:.2f} GB/s, {local_share_of_plain_copy:.0%} of that copy"),
        ("load from the peer", "{remote_gb_per_s:.2f} GB/s, {remote_ms:.0f} ms"),
        ("its first layer, layer-wise", "{first_layer_ms:.1f} ms"),
        ("one page from the peer", "{one_page_ms:.2f} ms"),
        ("lookup at the peer", "{lookup_ms:.2f} ms"),
    ):
        table.add_row(measure, form.format(**report))
    return table
