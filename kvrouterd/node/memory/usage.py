"""How much of a node each namespace and tenant takes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from kvrouterd.node.memory.memory import Memory


@dataclass
class Usage:
    """One namespace's pages in all tiers. Each shard and group counts as pages of its own."""

    identity: Mapping[str, str]
    pages: int = 0
    size_bytes: int = 0
    pinned_bytes: int = 0
    tokens: int = 0


def usage_by_namespace(memory: Memory) -> dict[bytes, Usage]:
    pinned_pages: Counter[bytes] = Counter()
    for pin in memory.pins.listed():
        pinned_pages[pin.shelf.spec.id] += len(pin.rows)
    usages: dict[bytes, Usage] = {}
    for shelf in memory.shelves.by_id.values():
        spec, pages = shelf.spec, len(shelf.row_by_hash)
        usage = usages.setdefault(spec.namespace, Usage(spec.identity))
        usage.pages += pages
        usage.size_bytes += pages * shelf.page_bytes
        usage.pinned_bytes += pinned_pages[spec.id] * shelf.page_bytes
        # A namespace's shelves hold parts of the same tokens.
        page_tokens = spec.identity.get("page_tokens", "")
        if page_tokens.isdecimal() and len(page_tokens) < 10:
            usage.tokens = max(usage.tokens, pages * int(page_tokens))
    return usages


def quotas(memory: Memory) -> dict[str, tuple[int, int]]:
    """By tenant: its limit, and the memory that counts against it."""
    return {tenant: (quota.limit_bytes, quota.used_bytes) for tenant, quota in memory.store.quotas.items()}
