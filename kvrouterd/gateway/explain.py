"""A plan and the gateway's state as JSON, for `kvrouterd explain` and `status`."""

from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from kvrouterd.gateway.engine import names_of
from kvrouterd.gateway.planner import Plan, Planner
from kvrouterd.gateway.prefill import split_roles
from kvrouterd.gateway.problems import Problems
from kvrouterd.gateway.request import CHAT, COMPLETIONS, RefusalError, Request
from kvrouterd.gateway.tokens import model_of


async def explain(planner: Planner, body: bytes) -> dict[str, Any]:
    """Plans a chat or completion, and sends it nowhere. Raises RefusalError."""
    request = Request.parse(COMPLETIONS, body, {})
    request.path = CHAT if "messages" in request.fields else COMPLETIONS
    if not request.messages and not request.fields.get("prompt"):
        raise RefusalError(400, "invalid_body", "a request needs `messages` or `prompt`")
    # An operator may name the model as it is registered, which its engines do not know.
    healthy = planner.engines_for("")
    named = [each for each in healthy if each.report and request.model in names_of(each.report)]
    if named and not any(each.serves(request.model) for each in healthy):
        request.fields["model"] = model_of(named[0])
        engines = named
    else:
        engines = planner.engines_for(request.model)
    plan = await planner.plan(request, engines)
    prefill = split_roles(plan)
    return {
        "prompt_tokens": plan.prompt_tokens,
        "is_exact": plan.is_exact,
        "fallback": plan.fallback,
        "prefill": prefill.engine.name if prefill else None,
        "engines": [
            {
                "engine": option.engine.name,
                "node": option.engine.node,
                "role": option.engine.role,
                "reason": option.reason,
                "engine_tokens": option.engine_tokens,
                "affinity_tokens": option.affinity_tokens,
                "node_tokens": option.node_tokens,
                "disk_tokens": option.disk_tokens,
                "peer_tokens": option.peer_tokens,
                "requests": option.engine.backlog.requests + option.engine.other_requests,
                "cost": round(option.cost),
            }
            for option in plan.options
        ],
        "nodes": _holders(plan),
    }


def routes(planner: Planner, problems: Problems) -> list[web.RouteDef]:
    async def status(_: web.Request) -> web.Response:
        return web.json_response(
            MessageToDict(
                problems.status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
        )

    async def explain_request(incoming: web.Request) -> web.Response:
        try:
            return web.json_response(await explain(planner, await incoming.read()))
        except RefusalError as refusal:
            return web.json_response({"error": str(refusal)}, status=refusal.status)

    return [web.get("/v1/status", status), web.post("/v1/explain", explain_request)]


def _holders(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "node": node,
            "model": found.report.model,
            "memory_tokens": prefix.host_pages * found.report.recipe.page_tokens,
            "disk_tokens": prefix.disk_pages * found.report.recipe.page_tokens,
        }
        for found in dict.fromkeys(plan.found.values())
        for prefix in found.prefixes.prefixes
        for node in prefix.nodes
        if prefix.disk_pages
    ]
