"""References to engine blocks that saves are reading.

A pinned block is not reused, so a request may finish or be preempted without waiting for its saves.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# The engine waits this long for a save's blocks before it preempts a request instead.
_PATIENCE_S = 0.5


@dataclass
class _Pin:
    blocks: list[Any]
    workers_left: int
    started_s: float


class Pins:
    def __init__(self, block_pool: Any, workers: int) -> None:
        self._pool, self._workers = block_pool, workers
        self._pins: dict[int, _Pin] = {}
        self._numbers = itertools.count()
        self._pinned_blocks = 0

    def __len__(self) -> int:
        return len(self._pins)

    @property
    def are_many(self) -> bool:
        """A frozen node must not be able to take the engine's whole cache."""
        return bool(self._pinned_blocks > self._pool.num_gpu_blocks // 4)

    def add(self, block_ids: Iterable[int]) -> int:
        blocks, number = [self._pool.blocks[block_id] for block_id in block_ids], next(self._numbers)
        self._pool.touch(blocks)
        self._pins[number] = _Pin(blocks, self._workers, time.monotonic())
        self._pinned_blocks += len(blocks)
        return number

    def release(self, ended: Counter[int]) -> None:
        for number, workers in ended.items():
            pin = self._pins[number]
            pin.workers_left -= workers
            if not pin.workers_left:
                # The tail first, so that it is the first to be evicted.
                self._pool.free_blocks(reversed(self._pins.pop(number).blocks))
                self._pinned_blocks -= len(pin.blocks)

    def will_free_soon(self) -> bool:
        recent = (pin for pin in self._pins.values() if time.monotonic() - pin.started_s < _PATIENCE_S)
        return any(block.ref_cnt == 1 for pin in recent for block in pin.blocks)
