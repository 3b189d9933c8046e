"""What tracing costs a load of one page.

usage: tracing.py [CHECKOUT]

CHECKOUT is another version of the project to compare with, with its kernel built. It runs twice, which shows
the noise. Each variant has its own client, router and two nodes, and the variants take turns.
"""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from support import MIB, Engine, nodes

ROOT = Path(__file__).resolve().parents[1]
STARTS, TURNS, LOADS = 4, 12, 50


def serve_turns():
    """For each line of input, prints the microseconds that each load took."""
    with nodes(16 * MIB, (), ()) as (owner, reader):
        local, remote = Engine(owner, 1, 1, 64 << 10), Engine(reader, 1, 1, 64 << 10)
        remote.wait_for(hashes := local.publish())
        for _ in sys.stdin:
            samples = defaultdict(list)
            for name, engine in (("local", local), ("remote", remote)):
                for _ in range(LOADS):
                    started_s = time.perf_counter()
                    load = engine.cache.load(hashes, [0], keep=False)
                    submitted_s = time.perf_counter()
                    assert load.result().pages == 1
                    samples[name].append(1e6 * (time.perf_counter() - started_s))
                    samples["submit"].append(1e6 * (submitted_s - started_s))
            print(json.dumps(samples), flush=True)
        local.client.close()
        remote.client.close()


def start(checkout, variables):
    others = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    environment = others | variables | {"PYTHONPATH": f"{checkout}:{checkout}/client"}
    command = [sys.executable, __file__, "--turns"]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def take_turn(child):
    print(file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def compare(checkouts):
    sys.path.append(str(ROOT))
    from tests.tracing.collector import Collector

    with Collector() as collector:
        on = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint()}
        variants = {f"{each}{again}": (each, {}) for each in checkouts for again in ("", ", again")}
        variants["off"] = ROOT, {}
        variants["on, not sampled"] = ROOT, on | {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}
        variants["on, sampled"] = ROOT, on
        samples = {name: defaultdict(list) for name in variants}
        for _ in range(STARTS):
            with ExitStack() as stack:
                children = {name: stack.enter_context(start(*each)) for name, each in variants.items()}
                for child in children.values():
                    take_turn(child)
                for _ in range(TURNS):
                    for name in np.random.default_rng().permutation(list(children)):
                        for measure, values in take_turn(children[name]).items():
                            samples[name][measure] += values
            assert collector.spans
            collector.spans, collector.received = [], b""
    for name, measures in samples.items():
        print(
            name, *(f"{measure} {np.median(values):.0f} us" for measure, values in measures.items()), sep="; "
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["--turns"]:
        serve_turns()
    else:
        compare([Path(each).resolve() for each in sys.argv[1:]])
