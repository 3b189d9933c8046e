"""Receives into a GPU's memory by way of the host's, since a socket cannot reach it."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvrouterd.transport.interface import Buffer, Completion


def through_host(buffers: Sequence[Any], on_done: Completion) -> tuple[Sequence[Buffer], Completion]:
    """Puts an array in the place of each tensor. The new completion copies those on, and calls the old."""
    # A batch's pages come last, and are all in one pool.
    if isinstance(buffers[-1], np.ndarray | memoryview):
        return buffers, on_done
    landings = [each if isinstance(each, memoryview) else np.zeros(each.nbytes, np.uint8) for each in buffers]

    def copy() -> str | None:
        try:
            for buffer, landing in zip(buffers, landings, strict=True):
                if buffer is not landing:
                    buffer.copy_(sys.modules["torch"].from_numpy(landing))
        except RuntimeError as error:
            return f"cannot copy to the GPU: {error}"
        return None

    def on_landed(error: str | None) -> None:
        if error:
            on_done(error)
        else:
            copying = asyncio.get_running_loop().run_in_executor(None, copy)
            copying.add_done_callback(lambda _: on_done(copying.result()))

    return landings, on_landed
