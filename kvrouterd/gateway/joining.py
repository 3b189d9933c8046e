"""Joins a server to its nodes, its connectors' reports and its event sources. No I/O and no clock."""

from collections.abc import Mapping
from functools import lru_cache

from kvrouterd.gateway.engine import Engine, Server
from kvrouterd.serving.recipes import RecipeError, check_recipe
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport, HashRecipe
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse

_Connector = ListEnginesResponse.Connector


def join(
    server: Server,
    listings: Mapping[str, ListEnginesResponse],
    is_named: bool,
    own_requests: Mapping[Engine, int],
) -> None:
    """`listings` are those of the nodes that name the server, or with none, of all that might be its."""
    connectors: dict[int, list[_Connector]] = {}
    sources: dict[int, ListEnginesResponse.EventSource] = {}
    node_by_rank: dict[int, str] = {}
    for node, listing in listings.items():
        is_alone = is_named and len(listing.engine_urls) <= 1
        for connector in listing.connectors:
            if server.could_be(connector.report):
                connectors.setdefault(connector.report.rank, []).append(connector)
                if is_alone:
                    node_by_rank[connector.report.rank] = node
        for source in listing.event_sources:
            if source.engine_url == server.url or (is_alone and not source.engine_url):
                sources[source.rank] = source
                node_by_rank[source.rank] = node
    everyone = [connector for of_rank in connectors.values() for connector in of_rank]
    ranks = sorted(node_by_rank) or list(server.engines) or [0]
    # Naming only some ranks would leave the others idle, so the server then balances them itself.
    lacks_ranks = len(ranks) > 1 and len(ranks) < min((each.report.ranks for each in everyone), default=0)
    server.engines = {
        rank: server.engines.get(rank) or Engine(server, rank) for rank in ranks[: lacks_ranks or None]
    }
    for rank, engine in server.engines.items():
        own = connectors.get(rank) or everyone
        engine.node = node_by_rank.get(rank) or (next(iter(listings), "") if is_named else "") or engine.node
        engine.is_drained = engine.node in listings and listings[engine.node].drained
        _take_reports(engine, [each.report for each in own])
        if not own and is_named and any(each.connectors for each in listings.values()):
            engine.recipe_failure = "its node's connectors report other models than it lists"
        own_source = sources.get(rank)
        engine.event_number = own_source.number if own_source else 0
        engine.source_failure = own_source.failure if own_source else "its node follows no events"
        if lacks_ranks:
            engine.source_failure = "the nodes that name its URL have only some of its data-parallel ranks"
        ours = max(engine.backlog.requests, own_requests.get(engine, 0))
        engine.other_requests = max(0, own[0].busy_requests - ours) if is_named and len(own) == 1 else 0


def learn_tenant(server: Server, listings: Mapping[str, ListEnginesResponse], wanted: str) -> None:
    """A node does not know which of its URLs a connector has. Where that matters, only the probe tells."""
    tenants = {report.tenant for engine in server.engines.values() for report in engine.candidates}
    has_company = any(len(each.engine_urls) > 1 for each in listings.values())
    if len(tenants) > 1 or (has_company and (wanted or tenants - {wanted})):
        server.tenant = server.probed_tenant
    elif tenants:
        server.tenant = tenants.pop()
    elif server.tenant is None and not wanted:
        # It has no connector, and so no tenant.
        server.tenant = ""


def recipe_failure(report: EngineReport | None) -> str:
    return _check(report.recipe.SerializeToString()) if report else "no connector has reported a hash recipe"


@lru_cache(maxsize=256)
def _check(recipe: bytes) -> str:
    try:
        check_recipe(EngineReport(recipe=HashRecipe.FromString(recipe)))
    except RecipeError as error:
        return str(error)
    return ""


def _take_reports(engine: Engine, reports: list[EngineReport]) -> None:
    engine.candidates = list({each.SerializeToString(): each for each in reports}.values())
    if engine.report not in engine.candidates:
        likely = [each for each in engine.candidates if each.tenant == engine.server.probed_tenant]
        engine.report = (likely or engine.candidates)[-1] if engine.candidates else None
    engine.recipe_failure = recipe_failure(engine.report)
    roles = {each.role for each in engine.candidates}
    if roles:
        engine.role = roles.pop() if len(roles) == 1 else engine.probed_role
