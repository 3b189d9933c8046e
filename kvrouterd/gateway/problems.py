"""What keeps the gateway from routing by cache. The logs, a metric, `status` and `doctor` all show it."""

import asyncio
import logging
import time
from collections.abc import Iterator

from kvrouterd.gateway.checks import DISTRUST_S, Checks
from kvrouterd.gateway.engine import Engine
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.probe import Probes
from kvrouterd.gateway.tokens import Tokens
from kvrouterd_client._protocol.generated.status_pb2 import GatewayStatus

log = logging.getLogger(__name__)

FIXES = {
    "no_engines": "Give each node --engine-url, or the gateway its own. Check --tenant.",
    "engine_down": "Check that it runs, and that the gateway can reach that URL.",
    "engine_failing": "See its log. It gets requests again after 10 s, or if no other engine can.",
    "no_tenant": "Check that its connector reports and stores pages, or list it with --engine-url.",
    "no_router": "Check --router, and the token or certificates.",
    "no_recipe": "Give the engine this release's connector, and check that it reaches its node.",
    "no_tokenizer": "Let the gateway reach the engine's /tokenize, or give it --tokenizer.",
    "tokenizer_differs": "Give --tokenizer the engine's own, with its chat template, or drop it.",
    "no_events": "Turn on the engine's KV events, and give its node --engine-events.",
    "not_probed": "If the engine has an API key, give the gateway --engine-key-file.",
    "probe_failed": "Check that its connector stores pages, and that its node reports to this router.",
    "wrong_tokens": f"Check --tokenizer and the chat template. It tries again every {DISTRUST_S:g} s.",
    "wrong_hits": f"Check `kvrouterd status` for failing loads. It tries again every {DISTRUST_S:g} s.",
}
_MAX_LISTED = 64
_LOOK_S = 1.0


class Problems:
    """Gathers them from the gateway's parts."""

    def __init__(
        self, address: str, fleet: Fleet, index: Index, tokens: Tokens, checks: Checks, probes: Probes
    ) -> None:
        self._address = address
        self._fleet = fleet
        self._index = index
        self._tokens = tokens
        self._checks = checks
        self._probes = probes

    def current(self) -> Iterator[tuple[str, str]]:
        """Each one's kind, and what is wrong."""
        fleet = self._fleet
        if not any(fleet.engines()):
            tenants = ", ".join(
                sorted({repr(each.tenant) for each in fleet.servers.values() if each.tenant is not None})
            )
            yield "no_engines", "it knows no engine" + (f" but those of tenant {tenants}" if tenants else "")
        if self._index.failure:
            yield "no_router", f"it routes by affinity alone: {self._index.failure}"
        elif self._index.match_failure:
            yield "no_router", f"it routes by affinity alone: {self._index.match_failure}"
        for engine in fleet.undecided_engines():
            if not engine.server.failure:
                yield "no_tenant", f"engine {engine.name} is not used, since nothing shows whose it is"
        for model, cause in self._tokens.failures.items():
            yield "no_tokenizer", f"it routes {model} by affinity alone: {cause}"
        for model, cause in self._tokens.differences.items():
            yield "tokenizer_differs", f"it tokenizes {model} in the engines, which is slower: {cause}"
        for (model, check), example in self._checks.failures.items():
            state = "tries the index again for" if self._checks.trusts(model) else "uses affinity alone for"
            yield f"wrong_{check}", f"it {state} {model}: {example}"
        for engine in fleet.engines():
            for kind, what in self._of_engine(engine):
                yield kind, f"engine {engine.name}: {what}"

    def status(self) -> GatewayStatus:
        engines = list(self._fleet.engines())
        status = GatewayStatus(
            address=self._address,
            engines=len(engines),
            healthy_engines=sum(not (engine.server.failure or engine.is_drained) for engine in engines),
        )
        for kind, what in list(self.current())[:_MAX_LISTED]:
            status.problems.add(kind=kind, what=what[:500], fix=FIXES[kind])
        return status

    async def keep_logging(self) -> None:
        """Logs each one that has lasted two looks, since an engine that starts passes through several."""
        seen: set[tuple[str, str]] = set()
        logged: set[tuple[str, str]] = set()
        while True:
            now = set(self.current())
            for kind, what in sorted((now & seen) - logged):
                log.warning("%s. %s", what, FIXES[kind])
            logged = now & seen
            seen = now
            await asyncio.sleep(_LOOK_S)

    def _of_engine(self, engine: Engine) -> Iterator[tuple[str, str]]:
        if engine.server.failure:
            yield "engine_down", engine.server.failure
        elif time.monotonic() < engine.server.resting_until_s:
            yield "engine_failing", "its latest replies were server errors"
        elif engine.recipe_failure:
            yield "no_recipe", f"it is routed to by affinity alone: {engine.recipe_failure}"
        elif engine.probe_failure:
            yield "probe_failed", f"it is routed to by affinity alone: {engine.probe_failure}"
        else:
            if cause := self._probes.unsent.get(engine):
                yield "not_probed", f"its hashes are unproven: {cause}"
            if engine.event_failure:
                yield "no_events", f"what is in its own cache is guessed: {engine.event_failure}"
