"""`SIMULATION_SEEDS=10000` runs more seeds, and `SIMULATION_SEEDS=41:42` only seed 41."""

import inspect
import logging
import os
import textwrap
from collections import Counter

import pytest

from kvrouterd.node.intake import Intake
from kvrouterd.node.inventory import Inventory
from kvrouterd.node.spill import Spiller
from kvrouterd.router.directory import MemoryDirectory
from kvrouterd.router.service import RouterService
from kvrouterd.store.store import Store
from tests.simulation.world import simulate

SEEDS = range(*map(int, os.environ.get("SIMULATION_SEEDS", "200").split(":")))


@pytest.fixture(autouse=True)
def _silence():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def test_every_seed_passes_its_audits_and_converges():
    happened = Counter()
    for seed in SEEDS:
        try:
            happened += simulate(seed).faults
        except AssertionError as error:
            raise AssertionError(f"reproduce it with SIMULATION_SEEDS={seed}:{seed + 1}") from error
    print(happened)
    assert len(SEEDS) < 10 or {"drop", "duplicate", "delay", "restart a node", "restart a router"} < {
        *happened
    }


def test_a_seed_gives_the_same_run_again():
    assert simulate(1).trace == simulate(1).trace != simulate(2).trace


BUGS = {
    "a missed release": (Intake.close, "self._node.store.abort(self._unsealed)", "pass", "claim has leaked"),
    "a stale incarnation": (MemoryDirectory.join, "earlier.arrival > member.arrival", "False", "older run"),
    "an ignored gap": (RouterService._follow, "report.sequence != sequence", "False", "never gave|converged"),
    "a silent eviction": (Store.drop, "self._announce(shelf, kept, False)", "pass", "miscounted|converged"),
    "no snapshot": (
        Inventory._snapshot,
        "journal.record(shelf.spec, region.tier, hashes, True)",
        "pass",
        "converged",
    ),
    "a node never swept": (MemoryDirectory.leave, "spawn(self._sweep())", "None", "leaked pages"),
    "freeing a claimed page": (
        Store.drop,
        "rows[self.table.claims[rows] == 0]",
        "rows",
        "no page|miscounted",
    ),
    "a page moved unwritten": (Spiller._move, "await node.pools.copy_on_thread", "slice", "other bytes"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    method, sound, broken, finding = BUGS[bug]
    source, (owner, name) = textwrap.dedent(inspect.getsource(method)), method.__qualname__.split(".")
    assert source.count(sound) == 1, "the code has changed: plant this bug afresh"
    exec(source.replace(sound, broken), method.__globals__, defined := {})
    monkeypatch.setattr(method.__globals__[owner], name, defined[name])
    with pytest.raises(AssertionError, match=finding):
        for seed in range(200):
            simulate(seed)
