"""The pages in an engine's own cache, as its KV events tell them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack

from kvrouterd.node.routing.journal import REPORT_PAGES, Journal, Journals
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import EVENT_HASH_PARTS, ShelfSpec

MALFORMED = (ValueError, TypeError, LookupError, msgpack.UnpackException)

_MAX_PAGES = 1 << 22
# The fields of the events that are arrays, as older engines send them.
_ARRAY_FIELDS = {
    "BlockStored": ("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora", "medium"),
    "BlockRemoved": ("type", "block_hashes", "medium"),
}
# Cache groups of these kinds keep only the end of a prefix.
_PARTIAL_KINDS = ("sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba")


class EngineCache:
    """The pages of one engine or data-parallel rank.

    Where events leave doubt it lists too few: those cost a worse route, and too many would mislead.
    """

    def __init__(self, journals: Journals, engine: str) -> None:
        self.engine = engine
        # As the latest batch gave it.
        self.rank: int | None = None
        # What the routers know the pages by. Empty until the model is known.
        self.specs: Sequence[ShelfSpec] = ()
        # vLLM may hold one hash in several blocks, and reports each.
        self.copies: Counter[bytes] = Counter()
        # The one cache group that is followed: whether it is partial, and its index.
        self._group: tuple[bool, int] | None = None
        self._journals = journals

    def list_under(self, specs: Sequence[ShelfSpec]) -> None:
        if [spec.id for spec in specs] != [spec.id for spec in self.specs]:
            self._record(list(self.copies), False)
            self.specs = specs
            self._record(list(self.copies), True)

    def apply(self, payload: bytes) -> None:
        """Takes one batch. Raises one of MALFORMED."""
        _, events, *rest = msgpack.unpackb(payload)
        if rest and type(rest[0]) is int and 0 <= rest[0] < 1 << 32:
            self.rank = rest[0]
        for event in map(_as_map, events):
            if event["type"] == "AllBlocksCleared":
                self.clear()
            elif event["type"] in _ARRAY_FIELDS and self._follows(event):
                hashes = [self._shortened(each) for each in event["block_hashes"]]
                if event["type"] == "BlockStored":
                    self._store(hashes, starts_prompt=event.get("parent_block_hash") is None)
                else:
                    self._remove(hashes)

    def clear(self) -> None:
        self._record(list(self.copies), False)
        self.copies.clear()
        self._group = None

    def snapshot(self, journal: Journal) -> Iterator[bool]:
        """Records a slice at each step."""
        hashes = list(self.copies)
        for start in range(0, len(hashes), REPORT_PAGES):
            still_held = [each for each in hashes[start : start + REPORT_PAGES] if each in self.copies]
            for spec in self.specs:
                journal.record(spec, common_pb2.TIER_ENGINE, still_held, True)
            yield True

    def _follows(self, event: Mapping[str, Any]) -> bool:
        """Of the groups in the engine's own memory, the first that keeps whole prefixes is followed."""
        if event.get("medium") not in (None, "GPU") or event.get("ownership"):
            return False
        index = event.get("group_idx") or 0
        if event["type"] == "BlockStored":
            group = event.get("kv_cache_spec_kind") in _PARTIAL_KINDS, index
            if not self._group or group < self._group:
                self.clear()
                self._group = group
        return self._group is not None and self._group[1] == index

    def _store(self, hashes: list[bytes], starts_prompt: bool) -> None:
        new = [each for each in hashes if each not in self.copies]
        # vLLM's full reports repeat a prompt's cached blocks from the first. SGLang's tree has no copies.
        self.copies.update(set(new) if starts_prompt or self.engine != "vllm" else hashes)
        self._record(new, True)
        if len(self.copies) > _MAX_PAGES:
            raise ValueError(f"more than {_MAX_PAGES} blocks")

    def _remove(self, hashes: list[bytes]) -> None:
        gone = []
        for page_hash in hashes:
            copies = self.copies.pop(page_hash, 0)
            if copies > 1:
                self.copies[page_hash] = copies - 1
            elif copies:
                gone.append(page_hash)
        self._record(gone, False)

    def _record(self, hashes: list[bytes], held: bool) -> None:
        for spec in self.specs if hashes else ():
            self._journals.record(spec, common_pb2.TIER_ENGINE, hashes, held)

    def _shortened(self, block_hash: Any) -> bytes:
        if isinstance(block_hash, int):
            return (block_hash % (1 << 64)).to_bytes(8, "big")
        if not isinstance(block_hash, bytes):
            raise TypeError(f"a block hash is {type(block_hash).__name__}")
        return block_hash[EVENT_HASH_PARTS[self.engine]]


def _as_map(event: Any) -> Mapping[str, Any]:
    if isinstance(event, dict):
        return event
    return dict(zip(_ARRAY_FIELDS.get(event[0], ("type",)), event, strict=False))
