"""What a request goes through before it is sent and as its reply passes, whoever carries its bytes."""

import time
from dataclasses import dataclass
from typing import Any

from kvrouterd.gateway.backlog import Job
from kvrouterd.gateway.checks import Checks, Usage
from kvrouterd.gateway.choice import Option
from kvrouterd.gateway.engine import Engine
from kvrouterd.gateway.metrics import GatewayMetrics
from kvrouterd.gateway.planner import Plan, Planner
from kvrouterd.gateway.prefill import Prefills, split_roles
from kvrouterd.gateway.request import Request
from kvrouterd.gateway.tokens import model_of

ROUTE_HEADER = "x-kvrouterd-route"
MAX_ATTEMPTS = 3


@dataclass(eq=False)
class Dispatch:
    """A request that is ready to be sent."""

    plan: Plan
    started_s: float
    # The engine that has computed its prompt, if any, and what the decoder must be told of that.
    prefill: Option | None
    handoff: dict[str, Any]

    def route(self, option: Option) -> str:
        """For ROUTE_HEADER."""
        route = self.plan.describe(option)
        return f"{route}; prefill={self.prefill.engine.name}" if self.prefill else route

    def added_fields(self, option: Option) -> dict[str, Any]:
        return self.handoff if self.prefill else self.plan.hint_fields(option)


class Dispatcher:
    """Serves the proxy and the Endpoint Picker alike."""

    def __init__(self, planner: Planner, prefills: Prefills, checks: Checks, metrics: GatewayMetrics) -> None:
        self._planner = planner
        self._prefills = prefills
        self._checks = checks
        self._metrics = metrics

    async def choose(self, request: Request, engines: list[Engine]) -> Dispatch:
        """Ranks the engines, and has a prefill engine compute the prompt if that pays."""
        started_s = time.monotonic()
        with request.span.child("gateway.choose") as span:
            plan = await self._planner.plan(request, engines, span)
            span.set(engines=len(engines), prompt_tokens=plan.prompt_tokens, fallback=plan.fallback)
        self._metrics.seconds.observe("chosen", time.monotonic() - started_s)
        prefill = split_roles(plan)
        if not prefill or (handoff := await self._prefills.run(plan, prefill)) is None:
            return Dispatch(plan, started_s, None, {})
        plan.is_handed_off = bool(handoff)
        for option in plan.options:
            option.peer_tokens = plan.prompt_tokens
        self._planner.rerank(plan)
        split_roles(plan)
        return Dispatch(plan, started_s, prefill, handoff)

    def count_start(self, dispatch: Dispatch, option: Option, job: Job, status: int) -> None:
        """At the first bytes of the reply's body."""
        plan = dispatch.plan
        now_s = time.monotonic()
        self._metrics.seconds.observe("first_byte", now_s - dispatch.started_s)
        self._planner.note_status(plan, option.engine, status)
        if status == 200 and plan.request.has_prompt:
            option.engine.backlog.first_token(job, now_s)
            self._metrics.routed[option.reason] += 1
            if plan.fallback:
                self._metrics.fallbacks[plan.fallback] += 1

    def check(self, plan: Plan, option: Option, tail: bytes) -> None:
        """Compares the plan with the usage at the end of the reply."""
        engine = option.engine
        if not plan.request.has_prompt or not (usage := Usage.find(tail)):
            return
        engine.reports_cached_tokens |= usage.cached_tokens is not None
        if engine.reports_cached_tokens:
            self._metrics.tokens["prompt"] += usage.prompt_tokens
            self._metrics.tokens["cached"] += usage.cached_tokens or 0
        # SGLang counts the prompt once for each sample.
        if not plan.is_exact or plan.request.fields.get("n") not in (None, 1):
            return
        self._checks.compare_tokens(model_of(engine), plan.prompt_tokens, usage.prompt_tokens)
        found = plan.found.get(engine)
        if not found or not engine.reports_cached_tokens or engine in plan.just_sent or plan.is_handed_off:
            return
        if plan.request.skips_cache:
            return
        cached_tokens = usage.cached_tokens or 0
        # Without events, the index cannot know what only the engine holds. A hit that nothing foresaw counts.
        if engine.event_failure and cached_tokens > option.indexed_tokens and option.cached_tokens:
            return
        page_tokens = found.report.recipe.page_tokens
        self._checks.compare_hit(model_of(engine), option.indexed_tokens, cached_tokens, page_tokens)
