"""Decides where a request goes. It always decides: what it cannot find out, it does without."""

import asyncio
import json
import time
from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from kvrouterd.gateway.affinity import Affinity, Trail
from kvrouterd.gateway.backlog import Job
from kvrouterd.gateway.checks import Checks
from kvrouterd.gateway.choice import Option, rank
from kvrouterd.gateway.engine import Engine
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.request import RefusalError, Request
from kvrouterd.gateway.tokens import Tokens, model_of
from kvrouterd.serving.hints import write_hint
from kvrouterd.serving.recipes import PromptHashes, RecipeError, prompt_hashes
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.spans import NO_SPAN, Span

# Why a request was routed without the router's index.
FALLBACKS = ("not_text", "no_recipe", "no_tokens", "no_router", "distrusted")
_CHARACTERS_PER_TOKEN = 4
# How long an engine is taken to keep what it was sent: until its events should have told, and without events.
_EVENT_DELAY_S = 1.0
_AFFINITY_S = 600.0
# Hashing more tokens than this would hold up the event loop.
_INLINE_HASH_TOKENS = 2048
_MAX_HINT_PAGES = 8192
_MAX_LISTED_MODELS = 20
_MAX_ERRORS = 3
_REST_S = 10.0


@dataclass(eq=False)
class Found:
    """A prompt's hashes under one recipe, and who holds them."""

    report: EngineReport
    hashes: PromptHashes
    prefixes: router_pb2.Prefixes


@dataclass(eq=False)
class Plan:
    """A request's engines, the best first."""

    request: Request
    trail: Trail
    options: list[Option]
    # Counted if `is_exact`, and otherwise estimated.
    prompt_tokens: int
    is_exact: bool = False
    # One of FALLBACKS, or empty.
    fallback: str = ""
    found: dict[Engine, Found] = field(default_factory=dict)
    # The engines that were sent the prompt so lately that the index may not know.
    just_sent: Collection[Any] = ()
    # vLLM's decoder then reports the prefill engine's cached tokens, and not its own.
    is_handed_off: bool = False
    # What sending it to each engine has added to the affinity.
    new_keys: dict[Engine, list[int]] = field(default_factory=dict)

    def describe(self, option: Option) -> str:
        """For the response's header."""
        words = (
            f"engine={option.engine.name}; reason={option.reason}; "
            f"cached={option.cached_tokens}; tokens={self.prompt_tokens}"
        )
        return f"{words}; fallback={self.fallback}" if self.fallback else words

    def hint_fields(self, option: Option) -> dict[str, Any]:
        """What to add to the request, so that the engine's node need not ask the router again."""
        found = self.found.get(option.engine)
        own_tokens = max(option.engine_tokens, option.node_tokens, option.disk_tokens)
        if not found or option.peer_tokens <= own_tokens or found.prefixes.fleet_pages > _MAX_HINT_PAGES:
            return {}
        engine = found.report.recipe.engine
        if engine not in ("vllm", "sglang"):
            return {}
        pages = found.prefixes.fleet_pages
        sources = [
            node for each in found.prefixes.prefixes if each.host_pages == pages for node in each.nodes
        ]
        # With several sources, the node's own choice knows which is near and alive.
        if len(sources) != 1 or sources == [option.engine.node]:
            return {}
        hint = write_hint(sources[0], found.hashes.pages[:pages])
        if engine == "sglang":
            # Its OpenAI routes have no `kv_hints`. This parameter reaches the scheduler, as text.
            return {"custom_params": {"supernode_peer": hint}}
        return {"kv_transfer_params": {"kv_hints": json.loads(hint)}}


class Planner:
    """Joins what the index, the engines' loads and earlier requests say."""

    def __init__(
        self,
        fleet: Fleet,
        index: Index,
        tokens: Tokens,
        checks: Checks,
        threads: Executor,
        cache_weight: float,
    ) -> None:
        self._fleet = fleet
        self._index = index
        self._tokens = tokens
        self._checks = checks
        self._threads = threads
        self._cache_weight = cache_weight
        self._affinity = Affinity()

    def engines_for(self, model: str) -> list[Engine]:
        """The healthy ones. Raises RefusalError if there is none."""
        able = [engine for engine in self._fleet.engines() if engine.serves(model)]
        if healthy := [engine for engine in able if not engine.server.failure]:
            now_s = time.monotonic()
            # A drained node's engine still answers, which is better than no answer.
            healthy = [engine for engine in healthy if not engine.is_drained] or healthy
            return [engine for engine in healthy if now_s > engine.server.resting_until_s] or healthy
        known = sorted({name for engine in self._fleet.engines() for name in engine.models})
        if able or not known:
            raise RefusalError(
                503, "no_engine", "no engine is up for this model: `kvrouterd status` says why"
            )
        listed = ", ".join(known[:_MAX_LISTED_MODELS])
        raise RefusalError(
            404, "model_not_found", f"no engine serves the model {model[:200]!r}, only {listed}"
        )

    async def plan(self, request: Request, engines: list[Engine], span: Span = NO_SPAN) -> Plan:
        """Call `commit` before anything is awaited, so that the next plan sees this one's load."""
        trail = Trail.of(
            json.dumps([request.model, request.salt, request.fields.get("lora_path")]),
            request.texts(),
            request.session,
        )
        plan = Plan(request, trail, [], trail.characters // _CHARACTERS_PER_TOKEN)
        if request.has_prompt:
            plan.fallback = await self._look_up(plan, engines, span)
        now_s = time.monotonic()
        plan.just_sent = just_sent = self._affinity.shares(trail, now_s - _EVENT_DELAY_S)
        sent = self._affinity.shares(trail, now_s - _AFFINITY_S)
        sessions_engine = self._affinity.of_session(trail)
        plan.options = [Option(engine) for engine in engines]
        for found in set(plan.found.values()):
            _add_holdings(found, [each for each in plan.options if plan.found.get(each.engine) is found])
        for option in plan.options:
            engine = option.engine
            has_events = engine in plan.found and not engine.event_failure
            share = (just_sent if has_events else sent).get(engine, 0.0)
            # A session's text may have changed at its start, yet most of its turns seldom have.
            if engine is sessions_engine and engine not in plan.found and share < 0.5:
                option.is_sessions = True
                share = 0.5
            option.affinity_tokens = int(share * plan.prompt_tokens)
        self.rerank(plan)
        return plan

    def rerank(self, plan: Plan) -> None:
        plan.options = rank(plan.options, max(1, plan.prompt_tokens), self._cache_weight, time.monotonic())

    def commit(self, plan: Plan, option: Option) -> Job:
        """Counts the request as the engine's. The caller must end the job in the engine's backlog."""
        now_s = time.monotonic()
        engine = option.engine
        engine.chosen_at_s = now_s
        job = engine.backlog.start(option.prefill_tokens, plan.request.is_streamed, now_s)
        plan.new_keys[engine] = self._affinity.note(
            plan.trail, engine, now_s + engine.backlog.tokens(now_s) / engine.backlog.tokens_per_s
        )
        return job

    def note_status(self, plan: Plan, engine: Engine, status: int) -> None:
        """An engine that fails at once looks idle, and would draw ever more requests."""
        server = engine.server
        if status != 200:
            self._affinity.forget(plan.new_keys.pop(engine, ()), engine)
        server.errors_in_a_row = server.errors_in_a_row + 1 if status >= 500 else 0
        if server.errors_in_a_row >= _MAX_ERRORS:
            server.resting_until_s = time.monotonic() + _REST_S

    async def _look_up(self, plan: Plan, engines: list[Engine], span: Span) -> str:
        """Fills in the tokens and the index's answers. Returns the fallback, if there is one."""
        request = plan.request
        if not request.is_plain_text:
            return "not_text"
        usable = [engine for engine in engines if engine.report and not engine.recipe_failure]
        if not usable:
            return "no_recipe"
        usable = [each for each in usable if not each.probe_failure and self._checks.trusts(model_of(each))]
        if not usable:
            return "distrusted"
        if self._index.failure:
            return "no_router"
        with span.child("gateway.tokenize") as step:
            tokens = await self._tokens.of(request, min(usable, key=lambda engine: engine.backlog.requests))
            step.end("unavailable" if tokens is None else "ok")
        if tokens is None:
            return "no_tokens"
        plan.prompt_tokens = len(tokens)
        plan.is_exact = True
        alike: dict[tuple[object, ...], list[Engine]] = {}
        for engine in usable:
            # Its node may have gone, or its report changed, while the prompt was tokenized.
            if (report := engine.report) and not engine.recipe_failure:
                key = report.model, report.tenant, report.recipe.test_hash, report.recipe.page_tokens
                alike.setdefault(key, []).append(engine)
        if not alike:
            return "no_recipe"
        with span.child("gateway.match") as step:
            fallbacks = await asyncio.gather(*(self._match(plan, tokens, each) for each in alike.values()))
            step.end("ok" if plan.found else "unavailable")
        return "" if plan.found else fallbacks[0]

    async def _match(self, plan: Plan, tokens: list[int], engines: list[Engine]) -> str:
        request = plan.request
        if not (report := engines[0].report):
            return "no_recipe"
        adapters = engines[0].server.adapters
        adapter = adapters.get(request.model) or adapters.get(request.model.partition(":")[2])
        if not adapter and request.model not in ("", *engines[0].models) and engines[0].models:
            return "no_recipe"  # An adapter that SGLang does not list.
        arguments = report, tokens, request.salt, adapter
        try:
            if len(tokens) <= _INLINE_HASH_TOKENS:
                hashes = prompt_hashes(*arguments)
            else:
                hashes = await asyncio.get_running_loop().run_in_executor(
                    self._threads, prompt_hashes, *arguments
                )
        # A caller's own token ids may be out of range, and its salt not Unicode.
        except (RecipeError, ValueError, OverflowError):
            return "no_recipe"
        prefixes = await self._index.match(report, hashes) if hashes.pages else router_pb2.Prefixes()
        if prefixes is None:
            return "no_router"
        plan.found |= dict.fromkeys(engines, Found(report, hashes, prefixes))
        return ""


def _add_holdings(found: Found, options: list[Option]) -> None:
    page_tokens = found.report.recipe.page_tokens
    by_node = {node: each for each in found.prefixes.prefixes for node in each.nodes}
    by_engine = {
        (node, each.number): each.pages for each in found.prefixes.engine_prefixes for node in each.nodes
    }
    for option in options:
        engine = option.engine
        option.peer_tokens = found.prefixes.fleet_pages * page_tokens
        if prefix := by_node.get(engine.node):
            option.node_tokens = prefix.host_pages * page_tokens
            option.disk_tokens = prefix.disk_pages * page_tokens
        if not engine.event_failure:
            option.engine_tokens = by_engine.get((engine.node, engine.event_number), 0) * page_tokens
