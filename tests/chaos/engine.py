"""A client process for the chaos run. It checks every byte that it loads, and appends what it sees to a file.

It works from the start, rests at a line "rest" on its standard input, and exits when that closes.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections import Counter, deque
from functools import lru_cache
from random import Random
from typing import NamedTuple

import numpy as np

from kvrouterd_client import Client, page_hashes


class Model(NamedTuple):
    page_bytes: int
    max_pages: int


# They share each pool, and no page size divides another.
MODELS = SMALL, *LARGE = Model(32 << 10, 96), Model(200 << 10, 14), Model(720 << 10, 4)
LAYERS = 4
# New prompts come with time, so that every client agrees on which are popular.
PROMPTS_PER_S = 3
BANKS = 2
CANARY = 0xA5
# Each page is a different stretch of this.
_NOISE = np.frombuffer(Random(0).randbytes(2 << 20), np.uint8)
_REST_S = 0.1


@lru_cache(maxsize=256)
def hashes_of(prompt, model=SMALL):
    return page_hashes(range(Random(prompt).randint(4, model.max_pages)), 1, salt=f"{model}{prompt}".encode())


class Slots:
    """Room for one prompt in a cache's tensors."""

    def __init__(self, model, layers, first):
        self.model, self.first = model, first
        self.layers = [layer[first : first + model.max_pages] for layer in layers]

    def bytes_of(self, page_hash):
        start = int.from_bytes(page_hash[:8]) % (len(_NOISE) - self.model.page_bytes)
        return _NOISE[start : start + self.model.page_bytes].reshape(LAYERS, -1)

    def of(self, hashes):
        return range(self.first, self.first + len(hashes))

    def write(self, hashes):
        for page, page_hash in enumerate(hashes):
            for layer, content in zip(self.layers, self.bytes_of(page_hash), strict=True):
                layer[page] = content

    def wrong_pages(self, hashes, layers=LAYERS):
        expected = np.array([self.bytes_of(each) for each in hashes], np.uint8).reshape(
            -1, LAYERS, self.model.page_bytes // LAYERS
        )
        differ = [(self.layers[each][: len(hashes)] != expected[:, each]).any(1) for each in range(layers)]
        return np.flatnonzero(np.any(differ, 0)).tolist()

    def paint(self):
        for layer in self.layers:
            layer[:] = CANARY

    def is_painted(self):
        return all(layer.min() == layer.max() == CANARY for layer in self.layers)


def register(client, banks, direct=False, model=SMALL):
    layers = list(np.zeros((LAYERS, banks * model.max_pages, model.page_bytes // LAYERS), np.uint8))
    name = f"chaos {model.page_bytes}"
    cache = (client.allocate if direct else client.register)(model=name, page_tokens=1, layers=layers)
    slots = [
        Slots(model, cache.layers if direct else layers, bank * model.max_pages) for bank in range(banks)
    ]
    for each in slots:
        each.paint()
    return cache, slots


class Worker:
    """One thread's requests. Between two of them, slots hold a canary that only a late write could change."""

    def __init__(self, cache, banks, direct, seed, report):
        self._cache, self._banks, self._direct = cache, deque(banks), direct
        self._random, self._report, self._counts = Random(seed), report, Counter()
        # Of a direct client: slots that the node may still use, and how to ask whether it has let go.
        self._busy = {}

    def run(self, started_s, resting):
        try:
            while not resting.wait(self._random.uniform(0, 2 * _REST_S)):
                self._banks.rotate()
                if self._is_free(slots := self._banks[0]):
                    newest = int((time.monotonic() - started_s) * PROMPTS_PER_S)
                    prompt = max(0, newest - int(self._random.expovariate(1 / 25)))
                    self._request(hashes_of(prompt, slots.model), slots)
                    self._report(counts=self._counts)
                    self._counts.clear()
            while not all(map(self._is_free, self._banks)):
                time.sleep(0.01)
        except Exception:
            self._report(violation=f"a call raised: {traceback.format_exc()}")

    def check_canaries(self):
        for slots in self._banks:
            self._is_free(slots)

    def _is_free(self, slots):
        if slots in self._busy:
            if self._busy[slots]():
                del self._busy[slots]
                slots.paint()
            return False
        if not slots.is_painted():
            self._report(violation="a late write")
        self._counts["canary checks"] += 1
        return True

    def _request(self, hashes, slots):
        self._timed("lookup", self._cache.start_lookup, hashes)
        load = self._load(hashes, slots)
        if not load.released(0.05):
            self._busy[slots] = load.released
        elif load.result().status == "miss" or self._random.random() < 0.2:
            self._store(hashes, slots)
        else:
            slots.paint()

    def _load(self, hashes, slots):
        random = self._random
        layerwise, keep = random.random() < 0.3, random.choice([None, None, False, True])

        def meanwhile(load):
            if random.random() < 0.1:
                time.sleep(random.uniform(0, 0.01))
                load.cancel()
            elif layerwise:
                self._check(slots, hashes[: load.wait_layer(0)], layers=1)

        load = self._timed(
            "load", self._cache.load, hashes, slots.of(hashes), keep=keep, layerwise=layerwise, then=meanwhile
        )
        pages = load.result().pages
        self._check(slots, hashes[:pages])
        self._counts["checked bytes"] += pages * slots.model.page_bytes
        self._counts[f"checked pages of {slots.model.page_bytes} bytes"] += pages
        self._counts["direct bytes"] += pages * slots.model.page_bytes * (self._direct and not keep)
        return load

    def _store(self, hashes, slots):
        cache = self._cache
        slots.write(hashes)
        if self._direct and self._random.random() < 0.5:
            self._timed("publish", cache.publish, hashes, slots.of(hashes))
            self._busy[slots] = lambda: (
                self._timed("retract", cache.retract, slots.of(hashes)).result().status == "ok"
            )
        else:
            self._timed("store", cache.store, hashes, slots.of(hashes))
            slots.paint()

    def _check(self, slots, hashes, layers=LAYERS):
        if wrong := slots.wrong_pages(hashes, layers):
            self._report(violation=f"wrong bytes in pages {wrong} of {len(hashes)}")

    def _timed(self, name, call, *arguments, then=None, **options):
        timeout_s, started_s = self._random.choice([0.02, 0.3, 1, 1, 2, 3]), time.monotonic()
        transfer = call(*arguments, timeout=timeout_s, **options)
        if then:
            then(transfer)
        status = transfer.result().status
        if (ended_s := time.monotonic()) > started_s + timeout_s:
            self._report(late=[name, started_s, ended_s, ended_s - started_s - timeout_s])
        self._counts[f"{name} {status}"] += 1
        return transfer


def main(address, kind, started_s, report_path, large_model):
    descriptor = os.open(report_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def report(**news):
        os.write(descriptor, json.dumps(news).encode() + b"\n")

    direct, resting = kind == "direct", threading.Event()
    with Client(address) as client:
        workers = []
        for number, model in enumerate((SMALL, LARGE[int(large_model)])):
            cache, slots = register(client, BANKS, direct, model)
            while direct and not cache.direct:
                time.sleep(0.2)
                cache, slots = register(client, BANKS, direct, model)
            workers.append(Worker(cache, slots, direct, 2 * os.getpid() + number, report))
        threads = [threading.Thread(target=each.run, args=(float(started_s), resting)) for each in workers]
        for thread in threads:
            thread.start()
        report(state="working")
        sys.stdin.readline()
        resting.set()
        for thread in threads:
            thread.join()
        report(state="resting")
        sys.stdin.read()
        for worker in workers:
            worker.check_canaries()


if __name__ == "__main__":
    main(*sys.argv[1:])
