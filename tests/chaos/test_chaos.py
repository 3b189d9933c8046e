"""`make test-chaos`. CHAOS_FAULTS shortens it, and CHAOS_SEED picks another sequence of faults."""

import os
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import cycle, permutations
from pathlib import Path
from random import Random
from statistics import median

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd_client import Client
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from tests.chaos import engine
from tests.chaos.fleet import Chats, Fleet, descriptors, pool_mappings, private_mib
from tests.faults.network import Network, isolated
from tests.gateway.calls import wait_for_probes
from tests.gateway.simulated import MODEL
from tests.support import claimed, eventually, frozen, kill, summary

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 1000)), int(os.environ.get("CHAOS_SEED", 1))
ROUND_FAULTS, FAULT_GAP_S = 50, 0.6
# The longest outlasts a link's stall limit and a router's node expiry.
FAULT_LENGTHS_S = (0.2, 0.5, 1, 2.5, 5)
MAX_LATE_S = 0.25
MAX_GROWTH_MIB = 16
# A router may gain a query stream and its TCP connection from each node, and a node those to each router. A
# node's six links may each end up on a retired UCX worker, which has six descriptors, and its two current
# ones each start a timer.
MAX_NEW_DESCRIPTORS = {
    "router": 8,
    "gateway": 8,
    "node with a disk": 40,
    "node": 40,
    "direct client": 0,
    "client": 0,
}


class Faults:
    """Several overlap. Each is a method that returns what ends it."""

    def __init__(self, fleet, network):
        self.counts, self._fleet, self._network = Counter(), fleet, network
        self._random, self._harmed, self._active = Random(SEED), set(), []

    def run(self, until_faults):
        kinds = [self.kill_node, self.kill_router, self.kill_client, self.freeze_node, self.freeze_node]
        kinds += [
            self.freeze_router_or_gateway,
            self.freeze_client,
            self.partition,
            self.partition,
            self.loss,
            self.delay,
        ]
        next_s, deck = time.monotonic(), cycle(self._random.sample(kinds, len(kinds)))
        while self.counts.total() < until_faults or self._active:
            now_s = time.monotonic()
            for fault in [each for each in self._active if each[0] < now_s]:
                self._active.remove(fault)
                fault[1]()
            if next_s < now_s and self.counts.total() < until_faults and (mend := (kind := next(deck))()):
                self.counts[kind.__name__] += 1
                self._active.append((now_s + self._random.choice(FAULT_LENGTHS_S), mend))
                next_s = now_s + self._random.uniform(0, 2 * FAULT_GAP_S)
            time.sleep(0.02)

    def kill_node(self):
        return self._kill(self._fleet.nodes)

    def kill_router(self):
        return self._kill(self._fleet.routers)

    def kill_client(self):
        return self._kill(self._fleet.engines)

    def freeze_node(self):
        return self._freeze(self._fleet.nodes)

    def freeze_router_or_gateway(self):
        return self._freeze([*self._fleet.routers, self._fleet.gateway])

    def freeze_client(self):
        return self._freeze(self._fleet.engines)

    def partition(self):
        return self._impair(loss=1, one_way=self._random.random() < 0.3)

    def loss(self):
        return self._impair(loss=self._random.choice([0.01, 0.05, 0.3]))

    def delay(self):
        return self._impair(delay_s=self._random.choice([0.005, 0.05, 0.3]))

    def _impair(self, **how):
        daemons, cut = self._random.sample(self._fleet.daemons, 7), self._random.randint(1, 3)
        return self._network.impair(daemons[:cut], daemons[cut : self._random.randint(cut + 1, 7)], **how)

    def _kill(self, among):
        if victim := self._choose(among, self._fleet.survivors.values()):
            kill(victim)
            return partial(self._mend, victim, victim.start)
        return None

    def _freeze(self, among):
        def resume():
            victim.process.send_signal(signal.SIGCONT)
            getattr(victim, "freezes", []).append((started_s, time.monotonic()))

        if victim := self._choose(among, ()):
            started_s = time.monotonic()
            victim.process.send_signal(signal.SIGSTOP)
            return partial(self._mend, victim, resume)
        return None

    def _choose(self, among, spared):
        if not (able := [each for each in among if each not in self._harmed and each not in spared]):
            return None
        self._harmed.add(victim := self._random.choice(able))
        assert victim.process.poll() is None, f"a process died by itself: {victim.log[-3000:]}"
        return victim

    def _mend(self, victim, mend):
        self._harmed.remove(victim)
        mend()


class Probes:
    """Known pages, sent between known nodes while the engines go on working."""

    def __init__(self, fleet, stack):
        self._fleet, self.failover_s, self.slow_loads = fleet, [], []
        self._engines = {
            node: engine.register(stack.enter_context(Client(node.address)), 1) for node in fleet.nodes
        }
        self.client = stack.enter_context(Client(fleet.nodes[0].address))
        self.specs = {
            each: engine.register(self.client, 1, model=each)[0]._layout.specs[0] for each in engine.MODELS
        }

    def check_every_link(self):
        for owner, reader in permutations(self._fleet.nodes, 2):
            hashes = self._place([owner])
            eventually(lambda reader=reader, hashes=hashes: self._load(reader, hashes)[0] == (4, "ok"), 30)
            self._engines[owner][0].unpin(hashes).result()

    def check_failover(self, random):
        victim, spare, reader = random.sample(self._fleet.nodes, 3)
        # Each has a page of its own, so that the reader is seen to know and reach both.
        hashes = self._place([victim, spare])
        for owner in (victim, spare):
            own = self._place([owner])
            eventually(lambda own=own: self._load(reader, own)[0] == (4, "ok"), 30)
            self._engines[owner][0].unpin(own).result()
        with frozen(victim.process):
            results, seconds = zip(*(self._load(reader, hashes) for _ in range(8)), strict=True)
        assert set(results) == {(4, "ok")}, "a load failed though a live owner had its pages"
        self.failover_s.append(max(seconds))
        self.slow_loads.append(sum(each > 0.45 for each in seconds))
        for owner in (victim, spare):
            self._engines[owner][0].unpin(hashes).result()

    def _place(self, owners):
        hashes = engine.hashes_of(self._fleet.new_prompt())[:4]
        for owner in owners:
            cache, (slots,) = self._engines[owner]
            slots.write(hashes)
            eventually(
                lambda cache=cache: (
                    summary(cache.store(hashes, range(4)))
                    == summary(cache.pin(hashes, 60, timeout=5))
                    == (4, "ok")
                )
            )
        return hashes

    def _load(self, node, hashes):
        cache, (slots,) = self._engines[node]
        slots.paint()
        started_s = time.monotonic()
        result = cache.load(hashes, range(4), timeout=5, keep=False).result()
        assert not slots.wrong_pages(hashes[: result.pages])
        return summary(result), time.monotonic() - started_s


def wait_for_engines(fleet, state):
    eventually(lambda: all(each.news("state")[-1:] == [state] for each in fleet.engines), 60)


def count_descriptors(fleet, probes):
    """With every link up, and the least over 5 s, since closed channels and workers take moments to go."""
    probes.check_every_link()
    counts = {name: [] for name in fleet.survivors}
    for _ in range(20):
        time.sleep(0.25)
        for name, survivor in fleet.survivors.items():
            counts[name].append(descriptors(survivor.process))
    return {name: min(each) for name, each in counts.items()}


def check_at_rest(fleet, probes):
    prompts = [
        *range(int((time.monotonic() - fleet.started_s) * engine.PROMPTS_PER_S) + 1),
        *fleet.extra_prompts,
    ]
    prompts = [
        (spec, engine.hashes_of(each, model)) for model, spec in probes.specs.items() for each in prompts
    ]
    eventually(
        lambda: probes.client.clear(f"{MODEL}@1").status == "ok"
    )  # The pages of the gateway's engines.
    deadline_s = time.monotonic() + 30
    while differences := list(fleet.differences(prompts)):
        assert time.monotonic() < deadline_s, f"the index has not converged: {differences}"
    eventually(lambda: not any(map(claimed, fleet.nodes)))
    for each in fleet.engines:
        # A direct client keeps the mappings that its tensors are in.
        assert pool_mappings(each.process) <= 3, "a client has kept the mappings of earlier sessions"


def check_nothing_is_left(fleet):
    for each in fleet.engines:
        each.process.stdin.close()
    assert [each.process.wait(30) for each in fleet.engines] == [0] * 8
    for node in fleet.nodes:
        for name in ("clients", "claimed_pages", "allocated_bytes"):
            eventually(lambda node=node, name=name: node.metric(f"kvrouterd_{name}") == 0)
        assert node.metric("kvrouterd_pool_used_bytes") == node.metric("kvrouterd_domain_bytes")


@pytest.mark.chaos
@pytest.mark.timeout(3 * FAULTS + 600)
@isolated
def test_chaos(tmp_path):
    with Network(7) as network, Cluster() as cluster:
        fleet = Fleet(cluster, network, tmp_path)
        faults, memory, random = Faults(fleet, network), [], Random(SEED)
        try:
            with ExitStack() as stack:
                probes = Probes(fleet, stack)
                wait_for_engines(fleet, "working")
                wait_for_probes(fleet.gateway, 2)
                descriptors_before, started_s = count_descriptors(fleet, probes), time.monotonic()
                chats = Chats(fleet.gateway)
                while faults.counts.total() < FAULTS:
                    faults.run(min(FAULTS, faults.counts.total() + ROUND_FAULTS))
                    cluster.wait_ready()
                    probes.check_failover(random)
                    memory.append({name: private_mib(each.process) for name, each in fleet.survivors.items()})
                    print(
                        f"{faults.counts.total()} faults;",
                        {name: round(mib) for name, mib in memory[-1].items()},
                    )
                chats.stop()
                seconds = time.monotonic() - started_s
                for each in fleet.engines:
                    each.rest()
                wait_for_engines(fleet, "resting")
                descriptors_after = count_descriptors(fleet, probes)
                while fleet.servers:
                    fleet.servers.pop().close()
                check_at_rest(fleet, probes)
            check_nothing_is_left(fleet)
            tiers = {
                name: sum(node.metric(f"kvrouterd_{name}_total") for node in fleet.nodes)
                for name in ("evicted_pages", "disk_read_bytes", "moved_bytes")
            }
        finally:
            for number, daemon in enumerate(cluster.daemons):
                (tmp_path / f"daemon-{number}.log").write_text(daemon.log)
            for each in fleet.engines:
                each.process.kill()
                each.process.wait()
            print(f"The logs are in {tmp_path}.")
        packets = network.packets()

    calls = sum((Counter(counts) for each in fleet.engines for counts in each.news("counts")), Counter())
    latest = max((late for each in fleet.engines for late in each.lateness_s()), default=(0, ""))
    third = max(1, len(memory) // 3)
    growth_mib = {
        name: round(
            median(each[name] for each in memory[-third:])
            - median(each[name] for each in memory[-2 * third :][:third]),
            1,
        )
        for name in fleet.survivors
    }
    figures = {
        f"faults in {seconds:.0f} s": (faults.counts.total(), dict(faults.counts)),
        "packets": packets,
        "calls": dict(sorted(calls.items())),
        "requests through the gateway": dict(chats.outcomes),
        "the nodes, since their last starts": tiers,
        "latest call, in seconds past its deadline": latest,
        "slowest load with one of two owners frozen, in seconds": max(probes.failover_s),
        "of 8 such loads, those that waited": probes.slow_loads,
        "memory growth from the middle third to the last, in MiB": growth_mib,
        "descriptors": {
            name: (before, descriptors_after[name]) for name, before in descriptors_before.items()
        },
    }
    print("", *(f"{name}: {value}" for name, value in figures.items()), sep="\n")

    assert not [violation for each in fleet.engines for violation in each.news("violation")]
    assert not [path.name for path in tmp_path.glob("*.log") if "Traceback" in path.read_text()]
    assert all(outcome.startswith("200") for outcome in chats.outcomes)
    assert latest[0] <= MAX_LATE_S
    assert max(probes.failover_s) < 2.5 and max(probes.slow_loads) <= 2
    assert max(growth_mib.values()) <= MAX_GROWTH_MIB
    assert all(
        descriptors_after[name] <= before + MAX_NEW_DESCRIPTORS[name]
        for name, before in descriptors_before.items()
    )
    assert (
        shutil.disk_usage("/dev/shm").used == 0
        and len(Path("/proc/sysvipc/shm").read_text().splitlines()) == 1
    )
    # That the run did what it is for.
    assert all(packets.values()) and all(tiers.values())
    assert calls["load ok"] > FAULTS and calls["direct bytes"] and calls["publish ok"]
    assert all(calls[f"checked pages of {each.page_bytes} bytes"] for each in engine.MODELS)
    assert chats.outcomes["200 by node"] and INSTRUCTION_SETS
