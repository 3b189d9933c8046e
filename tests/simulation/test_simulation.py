"""`SIMULATION_SEEDS=10000` runs more seeds, and `SIMULATION_SEEDS=41:42` only seed 41."""

import logging
import os
from collections import Counter
from dataclasses import replace

import pytest

from kvrouterd.node.load import messages
from kvrouterd.node.load.driver import Loads
from kvrouterd.node.load.machine import LoadMachine, State
from kvrouterd.node.memory.assembly import Assembly
from kvrouterd.node.memory.transient import TransientPages
from kvrouterd.node.routing.inventory import Inventory
from kvrouterd.router.directory import MemoryDirectory
from kvrouterd.store.store import Store
from tests.simulation import scheduler, world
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
    expected = {
        "drop",
        "duplicate",
        "delay",
        "restart a node",
        "restart a router",
        "cancel_load",
        "mixed piece",
    }
    expected |= {f"link: {fault}" for fault in ("stall", "break", "corrupt", "busy")}
    expected |= {f"STATUS_{name}" for name in ("OK", "MISS", "TIMEOUT", "UNAVAILABLE", "FULL", "CORRUPT")}
    assert len(SEEDS) < 200 or expected | {state.name for state in State} < {*happened}


def test_a_seed_gives_the_same_run_again():
    assert simulate(1).trace == simulate(1).trace != simulate(2).trace


def instead(owner, name, replacement):
    """A bug that replaces one method. The replacement gets the sound method first."""

    def plant(monkeypatch):
        sound = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: replacement(sound, *arguments))

    return plant


def machine_that(change):
    """A bug in a load's machine. `change` gets the sound step, and gives the instructions."""

    class Faulty(LoadMachine):
        def step(self, event, now_s):
            return change(self, super().step, event, now_s)

    return lambda monkeypatch: monkeypatch.setattr(Loads, "machine_type", Faulty)


def nothing(*_):
    pass


async def nothing_awaited(*_):
    return True


def join_as_the_newest(join, directory, member, *rest):
    member.arrival = 1 << 62
    return join(directory, member, *rest)


def announce_only_gains(announce, store, shelf, rows, kept):
    if kept:
        announce(store, shelf, rows, kept)


def free_while_claimed(drop, store, rows):
    drop(store, rows)
    store._free(rows[(store.table.claims[rows] > 0)])


async def renumber(read, end):
    """As if the router did not look at sequence numbers."""
    message = await read(end)
    if getattr(message, "sequence", 0):
        message = type(message).FromString(message.SerializeToString())
        message.sequence = end.reports = getattr(end, "reports", 0) + 1
    return message


def never_drop_at_a_rewind(machine, step, event, now_s):
    instructions = step(event, now_s)
    is_rewind = isinstance(event, messages.Landed | messages.OwnerSilent)
    return [each for each in instructions if not (is_rewind and isinstance(each, messages.Drop))]


def end_before_the_last_is_sent(machine, step, event, now_s):
    machine.terms = replace(machine.terms, confirms=False)
    return [] if isinstance(event, messages.Sent) else step(event, now_s)


def deliver_what_did_not_land(machine, step, event, now_s):
    if isinstance(event, messages.OwnerSilent) and event.piece.is_local is None:
        event = messages.Landed(event.piece, event.piece.pages)
    return step(event, now_s)


def ignore_the_clock(machine, step, event, now_s):
    if isinstance(event, messages.Tick) and machine.lent:
        machine.wake_at_s = float("inf")
        return []
    return step(event, now_s)


BUGS = {
    "a missed release": (instead(Store, "abort", nothing), "claim has leaked"),
    "a stale incarnation": (instead(MemoryDirectory, "join", join_as_the_newest), "older run"),
    "an ignored gap": (instead(scheduler.End, "read", renumber), "never gave|converged"),
    "a silent eviction": (instead(Store, "_announce", announce_only_gains), "miscounted|converged"),
    "no snapshot": (instead(Inventory, "_snapshot", lambda *_: iter(())), "converged"),
    "a node never swept": (instead(MemoryDirectory, "_sweep", nothing_awaited), "leaked pages"),
    "freeing a claimed page": (
        instead(Store, "drop", free_while_claimed),
        "no page|miscounted|not claimed|NoneType",
    ),
    "a page moved unwritten": (instead(world.Pools, "copy_on_thread", nothing_awaited), "other bytes"),
    "fetched pages never freed": (instead(TransientPages, "_review", nothing), "neither kept nor freed"),
    "a last band ahead of its copy": (
        instead(Assembly, "when_copied", lambda _original, _, then: then()),
        "before it was kept",
    ),
    "pieces kept at a rewind": (machine_that(never_drop_at_a_rewind), "claim has leaked"),
    "an end before the last send": (machine_that(end_before_the_last_is_sent), "other pages than were"),
    "a piece delivered in flight": (machine_that(deliver_what_did_not_land), "other bytes"),
    "a deadline ignored": (machine_that(ignore_the_clock), "outlasted its deadline|ended late"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    plant, finding = BUGS[bug]
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(200):
            simulate(seed)
