"""Flag values as people type them."""

import re
from decimal import Decimal

from kvrouterd.serving.address import Address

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


def addresses(text: str) -> list[Address]:
    return [Address.parse(each.strip()) for each in text.split(",")]


def page_counts(text: str) -> list[int]:
    counts = [each.strip() for each in text.split(",")]
    if not all(re.fullmatch(r"[1-9]\d{0,8}", count) for count in counts):
        raise ValueError(f"{text!r} is not a list of page counts, such as 7500 or 250,2500,25000")
    return [int(count) for count in counts]


def weight(text: str) -> float:
    if not 0 <= (value := float(text)) < 1e9:
        raise ValueError(f"{text!r} is not a weight of 0 or more")
    return value


def index_url(text: str) -> str | None:
    """None for the router's own memory."""
    if text != "memory" and not text.startswith(("redis://", "rediss://")):
        raise ValueError("it must be `memory`, or a URL that starts with redis:// or rediss://")
    return None if text == "memory" else text


def http_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S{0,1000}", text):
        raise ValueError(f"{text!r} is not a URL, such as http://10.0.0.5:8000")
    return text.rstrip("/")


def label(text: str) -> str:
    if len(text.encode()) > 512:
        raise ValueError("it must be at most 512 bytes")
    return text
