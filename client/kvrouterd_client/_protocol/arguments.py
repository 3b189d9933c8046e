"""Checks of what callers pass. Misuse raises here, at once, and never from a transfer."""

import json
import struct
from numbers import Integral, Real
from typing import Any

import numpy as np

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.wire import MAX_HINT_BYTES, MAX_TIMEOUT_S, Integers


def integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if int(value) >= 1 << 32:
        raise ValueError(f"{name} must be under 2**32, not {value}")
    return int(value)


def integers(name: str, values: Any) -> Integers:
    """Returns a private copy of a list, range, numpy array or torch tensor."""
    if type(values) is list and values and type(values[0]) is int:
        # Several times as fast as numpy's own conversion.
        try:
            return np.frombuffer(bytearray(struct.pack(f"{len(values)}q", *values)), np.int64)
        except (struct.error, TypeError):
            pass
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (ValueError, TypeError):
        raise ValueError(f"{name} must be a flat list of integers") from None
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat list of integers, but has shape {array.shape}")
    if len(array) and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers of at most 64 bits, not {array.dtype}")
    return array.astype(np.int64)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    value.encode()  # A lone surrogate raises a ValueError here, in place of inside gRPC.
    return value


def hint_json(hint: Any) -> str:
    """A hint comes from a request, so a bad one is no misuse: the node counts it and asks the router."""
    if hint is None:
        return ""
    try:
        encoded = (
            hint.decode() if isinstance(hint, bytes) else hint if isinstance(hint, str) else json.dumps(hint)
        )
        return encoded if len(encoded.encode()) <= MAX_HINT_BYTES else "too long"
    except (TypeError, ValueError, RecursionError):
        return "not JSON"


def seconds(name: str, value: Any, maximum: int = MAX_TIMEOUT_S) -> float:
    if not isinstance(value, (float, int, Real)) or not 0 <= float(value) <= maximum:
        raise ValueError(f"{name} must be between 0 and {maximum} seconds, not {value!r}")
    return float(value)


def plain_slots(slots: Any, slot_count: int) -> Integers | None:
    """The quick way for the usual slots: a list of distinct integers in range. Otherwise None."""
    if type(slots) is list and kernel.INSTRUCTION_SETS:
        packed = kernel.extension.pack_plain_slots(slots, slot_count)
        return None if packed is None else np.frombuffer(packed, np.int64)
    return None


def check_slots(slots: Integers, slot_count: int, written: bool) -> None:
    if not len(slots):
        return
    ordered = slots.copy()
    ordered.sort()
    for slot in (ordered.item(0), ordered.item(-1)):
        if not 0 <= slot < slot_count:
            raise IndexError(f"slot {slot} is out of range: the tensors have slots 0 to {slot_count - 1}")
    if written and len(slots) > 1 and (at := (ordered[1:] == ordered[:-1]).tobytes().find(1)) >= 0:
        raise ValueError(f"slot {ordered[at]} is given for two pages of one load")


def check_layer(layer: Any, layer_count: int) -> None:
    if not isinstance(layer, Integral) or not 0 <= int(layer) < layer_count:
        raise IndexError(f"layer {layer!r} is out of range: the cache has layers 0 to {layer_count - 1}")
