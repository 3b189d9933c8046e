"""The tensors that `kvrouterd bench` moves. A shape is (layers, parts, pages, bytes in a page's part)."""

import re
import time
from typing import Any

import click
import numpy as np


class HostTensors:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.stored = np.random.default_rng().integers(0, 1 << 63, (*shape[:3], shape[3] // 8))
        self.loaded = np.zeros_like(self.stored)

    def clear_loaded(self) -> None:
        self.loaded.fill(0)

    def are_equal(self) -> bool:
        return all(map(np.array_equal, self.loaded, self.stored))

    def time_plain_copy(self) -> float:
        """One memcpy, on one thread."""
        started_s = time.perf_counter()
        self.loaded[...] = self.stored
        return time.perf_counter() - started_s


class DeviceTensors:
    def __init__(self, shape: tuple[int, ...], name: str) -> None:
        self._torch = torch = _import_torch(name)
        self._device = _find_device(torch, name)
        words = (*shape[:3], shape[3] // 8)
        try:
            self.stored = torch.randint(0, 1 << 62, words, device=self._device)
            self.loaded = torch.zeros_like(self.stored)
            self._pinned = torch.zeros(words, dtype=torch.int64, pin_memory=self._device.type != "cpu")
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise click.ClickException(f"cannot make the tensors on {name}: {cause}") from None

    def clear_loaded(self) -> None:
        self.loaded.zero_()
        self._wait()

    def are_equal(self) -> bool:
        return all(map(self._torch.equal, self.loaded, self.stored))

    def time_plain_copy(self) -> float:
        """One copy from pinned host memory."""
        self._wait()
        started_s = time.perf_counter()
        self.loaded.copy_(self._pinned, non_blocking=True)
        self._wait()
        return time.perf_counter() - started_s

    def _wait(self) -> None:
        self._torch.accelerator.current_stream(self._device).synchronize()


def _import_torch(name: str) -> Any:
    if not re.fullmatch(r"cuda(:[0-9]{1,2})?", name):
        raise click.UsageError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    try:
        import torch
    except ImportError:
        raise click.ClickException(f"--device {name} needs torch: install it beside kvrouterd") from None
    return torch


def _find_device(torch: Any, name: str) -> Any:
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        reason = "" if torch.version.cuda else ", and this build of torch has no CUDA"
        raise click.ClickException(f"--device {name}: there is no such GPU: {count} are visible{reason}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
