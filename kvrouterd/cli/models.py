"""Finds the registered models that a name on the command line stands for."""

from collections.abc import Iterable

import click

from kvrouterd.cli.calls import UnknownCallError, call_node
from kvrouterd.serving.logs import printable
from kvrouterd.serving.models import names_for, without_revision
from kvrouterd_client._protocol.generated import control_pb2

_LISTED_MODELS = 30

Model = control_pb2.ListModelsResponse.Model


def find_models(node: str, name: str, tenant: str | None, timeout_s: float) -> list[Model]:
    """Every revision of the name, for one tenant or with None for all. It fails if the fleet has none."""
    try:
        answer = call_node(node, "ListModels", control_pb2.ListModelsRequest(), timeout_s)
    except UnknownCallError:
        click.echo(
            "the node is of an earlier release, so it matches only the exact name and --tenant that "
            "`kvrouterd status` shows",
            err=True,
        )
        return [Model(model=name, tenant=tenant)]
    matches = [
        each
        for each in answer.models
        if name in names_for(each.model, each.served_names) and tenant in (None, each.tenant)
    ]
    if matches:
        return matches
    if "@" in name and answer.outcome.detail:
        return [Model(model=name, tenant=tenant)]  # Those that were not listed may have it.
    known = sorted({describe(each.model, each.tenant, each.served_names) for each in answer.models})
    listed = ", ".join(known[:_LISTED_MODELS] + ["..."] * (len(known) > _LISTED_MODELS)) or "none"
    unasked = f". But {answer.outcome.detail}" if answer.outcome.detail else ""
    raise click.ClickException(
        printable(f"no node has the model {describe(name, tenant or '')}. Known: {listed}{unasked}")
    )


def describe(model: str, tenant: str, served_names: Iterable[str] = ()) -> str:
    names = " or ".join([model, *sorted(set(served_names) - {model, without_revision(model)})])
    return f"{names} of --tenant {tenant}" if tenant else names
