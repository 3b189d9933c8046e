"""Has one engine compute a prompt, so that another can load it from the cache and decode."""

import asyncio
import logging
import time
from typing import Any

from kvrouterd.gateway.choice import Option
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.planner import Plan, Planner
from kvrouterd.gateway.tracing import engine_span
from kvrouterd.gateway.upstream import EngineError, Upstream

log = logging.getLogger(__name__)

# A decoder computes fewer tokens than this itself, sooner than a second engine could.
MIN_PREFILL_TOKENS = 256
# Stores are in the background, so the router may hear of the pages after the reply.
_STORE_WAIT_S = 0.5
_LOOK_S = 0.01
_ONE_TOKEN = {"max_tokens": 1, "stream": False, "n": 1}
_DROPPED_FIELDS = ("stream_options", "min_tokens", "max_completion_tokens", "best_of")


def split_roles(plan: Plan) -> Option | None:
    """Puts prefill engines last, as decoders of last resort. Returns the one to use first, if any."""
    prefills = [each for each in plan.options if each.engine.role == "prefill"]
    decoders = [each for each in plan.options if each.engine.role != "prefill"]
    plan.options = decoders + prefills
    if not (prefills and decoders and plan.request.has_prompt):
        return None
    return prefills[0] if plan.prompt_tokens - decoders[0].cached_tokens >= MIN_PREFILL_TOKENS else None


class Prefills:
    """Runs the first half of a request that has two engines."""

    def __init__(
        self, planner: Planner, index: Index, upstream: Upstream, timeout_s: float, outcomes: dict[str, int]
    ) -> None:
        self._planner = planner
        self._index = index
        self._upstream = upstream
        self._timeout_s = timeout_s
        self._outcomes = outcomes

    async def run(self, plan: Plan, option: Option) -> dict[str, Any] | None:
        """Returns what to add to the decoder's request. After None, the decoder computes the prompt."""
        engine = option.engine
        request = plan.request
        body = {name: value for name, value in request.fields.items() if name not in _DROPPED_FIELDS}
        body |= _ONE_TOKEN | plan.hint_fields(option)
        if engine.report and engine.report.recipe.engine == "vllm":
            body["kv_transfer_params"] = body.get("kv_transfer_params", {}) | {"do_remote_decode": True}
        job = self._planner.commit(plan, option)
        # Its one token comes at the end of its prefill, as a stream's first does.
        job.is_streamed = True
        try:
            url = engine.server.url + request.path
            with engine_span("gateway.prefill", request, option) as span:
                headers = request.headers | engine.headers | span.headers
                reply = await self._upstream.call(url, body, self._timeout_s, headers, as_caller=True)
            engine.backlog.first_token(job, time.monotonic())
        except EngineError as error:
            log.debug("engine %s did not prefill: %s", engine.name, error)
            self._outcomes["failed"] += 1
            return None
        finally:
            engine.backlog.end(job, time.monotonic())
        self._outcomes["ok"] += 1
        if handoff := reply.get("kv_transfer_params"):
            return {"kv_transfer_params": handoff}
        await self._wait_for_store(plan, option)
        return {}

    async def _wait_for_store(self, plan: Plan, option: Option) -> None:
        found = plan.found.get(option.engine)
        deadline_s = time.monotonic() + _STORE_WAIT_S
        while found and time.monotonic() < deadline_s:
            prefixes = await self._index.match(found.report, found.hashes)
            # An engine may hold back the page of the prompt's last token.
            if (
                prefixes is None
                or prefixes.fleet_pages >= (plan.prompt_tokens - 1) // found.report.recipe.page_tokens
            ):
                return
            await asyncio.sleep(_LOOK_S)
