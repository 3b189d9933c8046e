"""What may change while a plan waits for its tokens."""

import asyncio
from types import SimpleNamespace

from kvrouterd.gateway.engine import Engine, Server
from kvrouterd.gateway.planner import Planner
from kvrouterd.gateway.request import COMPLETIONS, Request
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport


def test_an_engine_that_loses_its_recipe_during_tokenizing_still_gets_the_request():
    engine = Engine(Server("http://engine"), 0, report=EngineReport(model="m"), recipe_failure="")

    async def tokenize(*_):
        engine.report, engine.recipe_failure = None, "its node has gone"
        return [1, 2, 3]

    index, checks = SimpleNamespace(failure=""), SimpleNamespace(trusts=lambda _: True)
    planner = Planner(None, index, SimpleNamespace(of=tokenize), checks, None, 1.0)
    plan = asyncio.run(planner.plan(Request(COMPLETIONS, {"prompt": "text"}), [engine]))
    assert (plan.fallback, plan.prompt_tokens) == ("no_recipe", 3)
    assert [option.engine for option in plan.options] == [engine]
