"""Sends each engine a prompt of a few pages, and requires the router to find them."""

import asyncio
import logging
import math
import random
import time
from weakref import WeakKeyDictionary

from kvrouterd.gateway.engine import Engine
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.joining import recipe_failure
from kvrouterd.gateway.request import COMPLETIONS
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.recipes import prompt_hashes
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport

log = logging.getLogger(__name__)

_PAGES = 3
_MIN_TOKENS = 64
# Ordinary tokens in any vocabulary.
_TOKEN_IDS = range(20, 120)
_REPLY_TIMEOUT_S = 60.0
_FIND_S = 5.0
_RETRY_S = 30.0
_LOOK_S = 0.1


class Probes:
    """Probes an engine when it comes up or its report changes, and again while the probe fails."""

    def __init__(
        self, fleet: Fleet, index: Index, upstream: Upstream, outcomes: dict[tuple[str, str], int]
    ) -> None:
        # Why a probe could not be sent.
        self.unsent: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()
        self._fleet = fleet
        self._index = index
        self._upstream = upstream
        self._outcomes = outcomes
        # What each engine's last probe was for, and when to probe it again all the same.
        self._probed: WeakKeyDictionary[Engine, tuple[list[EngineReport], float]] = WeakKeyDictionary()
        self._running: set[Engine] = set()

    async def run(self) -> None:
        while True:
            for engine in (*self._fleet.engines(), *self._fleet.undecided_engines()):
                if self._is_due(engine):
                    self._running.add(engine)
                    spawn(self._probe(engine))
            await asyncio.sleep(5 * _LOOK_S)

    def _is_due(self, engine: Engine) -> bool:
        if engine.server.failure or engine.recipe_failure or engine.is_drained:
            self._probed.pop(engine, None)
            engine.probe_failure = ""
            return False
        # An engine that only decodes stores nothing.
        if (
            engine in self._running
            or self._index.failure
            or all(each.role == "decode" for each in engine.candidates)
        ):
            return False
        reports, again_at_s = self._probed.get(engine, ([], 0.0))
        lost_proof = (
            engine.server.probed_tenant is None and again_at_s == math.inf and engine.probed_role != "decode"
        )
        return reports != engine.candidates or lost_proof or time.monotonic() > again_at_s

    async def _probe(self, engine: Engine) -> None:
        reports = engine.candidates
        usable = [report for report in reports if not recipe_failure(report)]
        page_tokens = max((report.recipe.page_tokens for report in usable), default=0)
        tokens = random.choices(_TOKEN_IDS, k=max(_MIN_TOKENS, _PAGES * page_tokens) + 1)
        body = {"prompt": tokens, "max_tokens": 1} | ({"model": engine.models[0]} if engine.models else {})
        is_settled = False
        try:
            await self._upstream.call(engine.server.url + COMPLETIONS, body, _REPLY_TIMEOUT_S, engine.headers)
            self.unsent.pop(engine, None)
            is_settled = await self._find(engine, usable, tokens)
        except EngineError as error:
            self.unsent[engine] = str(error)
        finally:
            self._probed[engine] = reports, math.inf if is_settled else time.monotonic() + _RETRY_S
            self._running.discard(engine)

    async def _find(self, engine: Engine, reports: list[EngineReport], tokens: list[int]) -> bool:
        """Returns whether all was found that should be."""
        deadline_s = time.monotonic() + _FIND_S
        is_stored = is_in_events = has_answer = False
        storing_roles = set()
        while time.monotonic() < deadline_s and not (is_stored and (is_in_events or engine.source_failure)):
            await asyncio.sleep(_LOOK_S)
            for report in reports:
                prefixes = await self._index.match(report, prompt_hashes(report, tokens))
                has_answer = prefixes is not None
                if prefixes and (
                    nodes := [node for each in prefixes.prefixes if each.disk_pages for node in each.nodes]
                ):
                    is_stored = True
                    engine.node = engine.node or nodes[0]
                    engine.server.probed_tenant = report.tenant
                    storing_roles |= {report.role} - {"decode"}
                    if report in engine.candidates:
                        engine.report = report
                is_in_events |= bool(prefixes and _has_engine(prefixes, engine))
        if not (has_answer or is_stored):
            return False
        engine.probed_role = storing_roles.pop() if len(storing_roles) == 1 else ""
        if not is_stored and any(each.role == "decode" for each in reports):
            engine.probed_role = "decode"
            engine.probe_failure = ""
            return True
        self._outcomes["probe", "right" if is_stored else "wrong"] += 1
        engine.probe_failure = "" if is_stored else f"the router did not find its pages within {_FIND_S:g} s"
        engine.events_missed_probe = is_stored and not (is_in_events or engine.source_failure)
        return is_stored and not engine.events_missed_probe


def _has_engine(prefixes: router_pb2.Prefixes, engine: Engine) -> bool:
    return any(
        each.number == engine.event_number and engine.node in each.nodes for each in prefixes.engine_prefixes
    )
