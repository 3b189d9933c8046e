"""`kvrouterd replay`: runs the fleets, and reports as a table, JSON or a chart."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvrouterd.replay.fleet import Fleet
from kvrouterd.replay.trace import Request, TraceError, read_trace
from kvrouterd.serving.weights import Weights


class LowerTiers(NamedTuple):
    disk_pages_per_node: int
    object_store_pages: int


def run_replay(
    trace: Path,
    nodes: int,
    capacities: Sequence[int],
    weights: Weights | None,
    eviction: str,
    tiers: LowerTiers,
    as_json: bool,
    plot: Path | None,
) -> None:
    figure = _new_figure(plot) if plot else None
    try:
        requests = read_trace(trace)
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        reports = [
            _replay(
                progress.track(requests, description=f"{pages:,} pages a node"),
                nodes,
                pages,
                weights,
                eviction,
                tiers,
            )
            for pages in capacities
        ]
    if as_json:
        click.echo(json.dumps(reports[0] if len(reports) == 1 else reports))
    else:
        Console().print(_table(reports))
    if figure and plot:
        _draw(figure, reports, plot)


def _replay(
    requests: Iterable[Request],
    nodes: int,
    pages_per_node: int,
    weights: Weights | None,
    eviction: str,
    tiers: LowerTiers,
) -> dict[str, Any]:
    shared, isolated = (
        Fleet(nodes, pages_per_node, True, weights, eviction, *tiers),
        Fleet(nodes, pages_per_node, False, None, eviction, tiers.disk_pages_per_node),
    )
    for request in requests:
        shared.serve(request)
        isolated.serve(request)
    tally = shared.tally
    return {
        "nodes": nodes,
        "pages_per_node": pages_per_node,
        **tiers._asdict(),
        "routing": "cache-aware" if weights else "round-robin",
        "eviction": eviction,
        "requests": sum(tally.requests_by_node),
        "pages": tally.pages,
        "hit_rate": tally.hit_rate,
        "isolated_hit_rate": isolated.tally.hit_rate,
        "local_pages": tally.local_pages,
        "transferred_pages": tally.remote_pages,
        "pages_from_disk": tally.disk_pages,
        "pages_from_object_store": tally.object_store_pages,
        "requests_by_node": tally.requests_by_node,
        "max_over_mean_load": max(tally.requests_by_node) * nodes / sum(tally.requests_by_node),
    }


def _table(reports: list[dict[str, Any]]) -> Table:
    title = "{requests:,} requests, {pages:,} pages, {nodes} nodes, {routing}".format(**reports[0])
    table = Table(title=title)
    sizes = {"disk": reports[0]["disk_pages_per_node"], "object store": reports[0]["object_store_pages"]}
    tiers = [name for name, pages in sizes.items() if pages]
    for heading in (
        "pages a node",
        "hit rate",
        "local",
        "remote",
        *tiers,
        "isolated",
        "pages moved",
        "busiest node",
    ):
        table.add_column(heading, justify="right")
    for report in reports:
        shares = (
            report["hit_rate"],
            report["local_pages"] / report["pages"],
            report["transferred_pages"] / report["pages"],
            *(report[f"pages_from_{name.replace(' ', '_')}"] / report["pages"] for name in tiers),
            report["isolated_hit_rate"],
        )
        table.add_row(
            f"{report['pages_per_node']:,}",
            *(f"{share:.1%}" for share in shares),
            f"{report['transferred_pages']:,}",
            f"{report['max_over_mean_load']:.2f}x mean",
        )
    return table


def _new_figure(path: Path) -> Any:
    """Refuses now what would fail after the whole replay."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise click.ClickException("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise click.ClickException(f"--plot {path} must be a .png, .svg or .pdf file in a folder that exists")
    return Figure(figsize=(7, 4), layout="constrained")


def _draw(figure: Any, reports: list[dict[str, Any]], path: Path) -> None:
    axes, reports = figure.subplots(), sorted(reports, key=lambda report: report["pages_per_node"])
    capacities = [report["pages_per_node"] for report in reports]
    for field, label in (
        ("hit_rate", f"shared, {reports[0]['routing']}"),
        ("isolated_hit_rate", "isolated, round-robin"),
    ):
        axes.plot(capacities, [100 * report[field] for report in reports], marker="o", label=label)
    axes.set(
        xlabel=f"pages on each of {reports[0]['nodes']} nodes",
        ylabel="hit rate, % of pages",
        xscale="log",
        ylim=(0, None),
    )
    axes.set_xticks(capacities, [f"{pages:,}" for pages in capacities])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
