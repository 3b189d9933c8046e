"""Flag values as people type them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h)?\s*", re.ASCII)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def size_bytes(text: str) -> int:
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 8GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if not 4096 <= size < 1 << 60:
        raise ValueError(f"{text!r} is {size} bytes, but a size must be at least 4KiB and under 1EiB")
    return size


def duration_s(text: str) -> float:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(f"{text!r} is not a duration, such as 500ms or 10s")
    seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]
    if not 0.2 <= seconds <= 86400:
        raise ValueError(f"{text!r} must be between 200ms and 24h")
    return seconds
