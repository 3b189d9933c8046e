"""Values as people type them."""

import os
import re
from decimal import Decimal
from pathlib import Path

from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.fields import Kind

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|min|h)?\s*", re.ASCII)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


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


def age_s(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d{1,7}(?:\.\d+)?)\s*(s|m|min|h|d)\s*", text, re.ASCII)) or not float(
        match[1]
    ):
        raise ValueError(f"{text!r} is not an age, such as 12h or 30d")
    return float(match[1]) * (_SECONDS_PER_UNIT | {"d": 86400})[match[2]]


def age_text(seconds: float) -> str:
    for unit, unit_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if not seconds % unit_s:
            return f"{seconds / unit_s:.0f}{unit}"
    return f"{seconds:.12g}s"


def object_store_url(text: str) -> str:
    if text.startswith(("file:///", "file://~")):
        return f"file://{path(text.removeprefix('file://'))}"
    if text and not re.fullmatch(r"s3://[a-z0-9][a-z0-9._-]*(/(?!\.\.?(/|$))[\w.=+-]+)*/?", text, re.ASCII):
        # Not shown, since it may hold a password.
        raise ValueError(
            "it must be s3://BUCKET/PREFIX, with only letters, digits and ._=+-/ in the prefix, "
            "or file:///FOLDER. Credentials go in the AWS_* variables"
        )
    return text.rstrip("/")


def size_text(size: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if not size % (1 << power):
            return f"{size >> power}{unit}"
    return str(size)


def rounded_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} B"


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{text!r} is not true or false")
    return text.lower() in ("true", "yes", "on", "1")


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    # No shell has seen a value in a file, a variable or after an equals sign.
    expanded = os.path.expanduser(text)
    if expanded.startswith(("~", "$")):
        raise ValueError(f"{text!r} starts with an unknown user or a variable: write the path out")
    return Path(expanded).absolute()


def page_counts(text: str) -> list[int]:
    counts = [each.strip() for each in text.split(",")]
    if not all(re.fullmatch(r"[1-9]\d{0,8}", count) for count in counts):
        raise ValueError(f"{text!r} is not a list of page counts, such as 7500 or 250,2500,25000")
    return [int(count) for count in counts]


def port(text: str) -> int:
    if not (re.fullmatch(r"\d{1,5}", text, re.ASCII) and int(text) < 1 << 16):
        raise ValueError(f"{text!r} is not a port, such as 7412")
    return int(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def weight(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text):
        raise ValueError(f"{text!r} is not a weight of 0 or more, such as 1.5")
    return float(text)


def http_url(text: str) -> str:
    if text and not re.fullmatch(r"https?://[^\s/]\S{0,1000}", text):
        raise ValueError(f"{text!r} is not a URL, such as http://10.0.0.5:8000")
    return text.rstrip("/")


def label(text: str) -> str:
    if len(text.encode()) > 512:
        raise ValueError("it must be at most 512 bytes")
    return text


def device(text: str) -> str:
    if not re.fullmatch(r"cuda:(0|[1-9]\d?)|cpu", text, re.ASCII):
        raise ValueError(f"{text!r} is not a GPU, such as cuda:0")
    return text


def numa_node(text: str) -> int:
    if not re.fullmatch(r"\d{1,4}", text, re.ASCII):
        raise ValueError(f"{text!r} is not the number of a NUMA node, such as 0")
    return int(text)


AGE = Kind("TIME", age_s, age_text)
OBJECT_STORE_URL = Kind("URL", object_store_url)
COUNT = Kind("N", count)
DEVICE = Kind("DEVICE", device)
ADDRESS = Kind("HOST:PORT", Address.parse)
DIRECTORY = Kind("DIR", path)
DURATION = Kind("TIME", duration_s, lambda seconds: f"{seconds:g}s")
FILE = Kind("FILE", path)
HTTP_URL = Kind("URL", http_url)
NAME = Kind("NAME", label)
NUMA_NODE = Kind("N", numa_node)
PORT = Kind("PORT", port)
SIZE = Kind("SIZE", size_bytes, size_text)
SWITCH = Kind("", switch, lambda on: str(on).lower())
TEXT = Kind("TEXT", label)
WEIGHT = Kind("N", weight, lambda value: f"{value:g}")
