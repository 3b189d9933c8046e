"""An engine's keys as page hashes and back, and as routers and hints name them."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, Literal

_GROUP_BYTES = 4
_ROUTER_BYTES = {"vllm": slice(-8, None), "sglang": slice(8)}


def from_hex(keys: Iterable[str]) -> list[bytes]:
    """SGLang's keys. vLLM's block hashes are page hashes as they are."""
    try:
        return [bytes.fromhex(key) for key in keys]
    except (TypeError, ValueError) as error:
        raise ValueError(f"a key must be a hexadecimal digest: {error}") from None


def from_offload_key(key: bytes) -> tuple[bytes, int]:
    """The page hash and cache group in a key of vLLM's offloading tiers."""
    if len(key) <= _GROUP_BYTES:
        raise ValueError(f"an offload key is a block hash and a group index, not {len(key)} bytes")
    return bytes(key[:-_GROUP_BYTES]), int.from_bytes(key[-_GROUP_BYTES:], "big")


def to_offload_key(page_hash: bytes, group: int) -> bytes:
    return page_hash + group.to_bytes(_GROUP_BYTES, "big")


def to_router(hashes: Iterable[bytes], engine: Literal["vllm", "sglang"]) -> list[int]:
    """The 64 bits of each hash that the engine's events and `kv.fetch` hints carry. There is no way back."""
    return [int.from_bytes(page_hash[_ROUTER_BYTES[engine]], "big") for page_hash in hashes]


def hint_text(hint: Any) -> str | None:
    """A request's hint, typed or not, as the client's `hint=`. It never raises: the node judges hints."""
    if hint is None or isinstance(hint, str):
        return hint
    try:
        return json.dumps(hint, default=_fields)
    except (TypeError, ValueError, RecursionError):
        return "not JSON"


def _fields(value: Any) -> Any:
    if names := getattr(value, "__struct_fields__", None):
        return {name: getattr(value, name) for name in names}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "items"):
        return dict(value.items())
    return list(value)
