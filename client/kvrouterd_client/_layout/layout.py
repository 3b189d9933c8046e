"""A registration's groups as shelves, and a request as legs: one for each shelf that it touches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from kvrouterd_client._copy.devices import check_torch
from kvrouterd_client._copy.plan import CopyPlan, Heads
from kvrouterd_client._layout.group import Group, GroupLayout
from kvrouterd_client._protocol.identity import Shard, ShelfSpec, any_of, digest, whole_pages
from kvrouterd_client._protocol.wire import Flags, Integers, leading_true, runs
from kvrouterd_client._session.allocated_slots import AllocatedSlots

MAX_GROUPS = 64


@dataclass(eq=False, slots=True)
class Leg:
    """Consecutive pages of a request, from one shelf to their slots or back."""

    group: GroupLayout
    spec: ShelfSpec
    plan: CopyPlan
    first_page: int
    hashes: list[bytes]
    slots: Integers
    # Set if the slots are themselves pages of this shelf, in the node's pool.
    extent: AllocatedSlots | None = None


class Layout:
    """One registration's groups, their namespace, and the shelves that hold their pages."""

    def __init__(
        self,
        groups: Sequence[Group],
        names: Mapping[str, str],
        page_tokens: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if (
            not isinstance(groups, list | tuple)
            or not 1 <= len(groups) <= MAX_GROUPS
            or not all(isinstance(group, Group) for group in groups)
        ):
            raise ValueError(f"groups must be a list of 1 to {MAX_GROUPS} Group objects")
        self.page_tokens = page_tokens
        self.rank = rank
        self.ranks = ranks
        self.groups: list[GroupLayout] = []
        self.layer_count = 0
        for group in groups:
            self.groups.append(GroupLayout(group, self.layer_count, rank, ranks))
            self.layer_count = max(self.layer_count, max(self.groups[-1].layers) + 1)
        self.identity = {**names, "page_tokens": str(page_tokens), "groups": str(len(groups))}
        # Pipeline stages differ in depth, so an opaque shard's layers go with the shard, not the namespace.
        self.shard_identity: dict[str, str] = {}
        for index, group in enumerate(self.groups):
            per_shard = group.is_opaque and ranks > 1
            self.identity |= _in_group(index, group.describe_kind())
            (self.shard_identity if per_shard else self.identity).update(
                _in_group(index, group.describe_layers())
            )
            if group.is_opaque:
                self.identity["shards"] = str(ranks)
        self.devices = {device for group in self.groups for device in group.devices}
        if self.devices:
            check_torch()
        # Whether the last survey found pages of another tensor-parallel size. Loads then start with one.
        self.met_other_sharding = False
        self.extents: dict[bytes, AllocatedSlots] = {}
        self._sources: dict[tuple[int, int], list[tuple[ShelfSpec, CopyPlan]]] = {}
        self._own_sources = [self.sources(index, group.shards)[0] for index, group in enumerate(self.groups)]
        self.specs = [spec for spec, _ in self._own_sources]
        self.kernel_names = {plan.kernel_name for _, plan in self._own_sources}

    @cached_property
    def keeps_every_page(self) -> bool:
        return all(group.keeps_every_page for group in self.groups)

    @cached_property
    def has_heads(self) -> bool:
        """Whether pages that were stored at another tensor-parallel size can be loaded."""
        return any(group.has_heads for group in self.groups)

    def pages_in(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_pages(self, tokens: int, at_least: int = 0) -> list[int]:
        if self.keeps_every_page:
            return [at_least] * len(self.groups)
        return [max(at_least, int(group.first_page(tokens, self.page_tokens))) for group in self.groups]

    def sources(self, index: int, shards: int) -> list[tuple[ShelfSpec, CopyPlan]]:
        """The shelves that hold this rank's part of a group, if that was stored in `shards` shards."""
        if (index, shards) not in self._sources:
            self._sources[index, shards] = list(self._find_sources(index, shards))
        return self._sources[index, shards]

    def legs(
        self, index: int, shards: int, pages: range, hashes: Callable[[Shard], list[bytes]], slots: Integers
    ) -> list[Leg]:
        """`hashes` gives a shard's hashes from page 0. `slots` ends with the last of those pages."""
        return [
            self._leg(index, source, pages, hashes(source[0].shard), slots)
            for source in self.sources(index, shards)
        ]

    def own_legs(self, hashes: list[bytes], slots: Sequence[Integers], tokens: int) -> list[Leg]:
        """The legs of this rank's own shelves: for each group, the pages needed after `tokens` tokens."""
        return [
            self._leg(index, self._own_sources[index], range(first_page, len(hashes)), hashes, slots[index])
            for index, first_page in enumerate(self.first_pages(tokens))
        ]

    def counted_pages(self, tokens: int, progress: Iterator[tuple[Leg, int]]) -> int:
        """The usable prefix, given how many pages of each leg are done."""
        pages = self.pages_in(tokens)
        reached = min(
            (leg.first_page + done for leg, done in progress if done < len(leg.hashes)), default=pages
        )
        # A shorter prefix would need pages from before the windows that were moved.
        return reached if reached == pages or not any(self.first_pages(tokens)) else 0

    def _leg(
        self,
        index: int,
        source: tuple[ShelfSpec, CopyPlan],
        pages: range,
        hashes: list[bytes],
        slots: Integers,
    ) -> Leg:
        (spec, plan) = source
        unslotted = len(hashes) - len(slots)
        hashes = hashes[pages.start : pages.stop]
        slots = slots[pages.start - unslotted : pages.stop - unslotted]
        return Leg(self.groups[index], spec, plan, pages.start, hashes, slots, self.extents.get(spec.id))

    def _find_sources(self, index: int, shards: int) -> Iterator[tuple[ShelfSpec, CopyPlan]]:
        group = self.groups[index]
        if not group.has_heads:
            tag = int.from_bytes(digest(self.shard_identity)[:8], "little") if shards > 1 else 0
            shard = Shard(index, group.shard, shards, tag)
            yield (
                ShelfSpec(self.identity, shard, group.band_bytes),
                CopyPlan(group.band_tensors(), None, group.band_bytes),
            )
            return
        stored = group.kv_heads // shards
        ours = range(group.shard * group.heads, (group.shard + 1) * group.heads)
        band_bytes = tuple(size // group.heads * stored for size in group.band_bytes)
        for source in range(ours[0] // stored, ours[-1] // stored + 1):
            start = max(ours.start, source * stored)
            stop = min(ours.stop, (source + 1) * stored)
            heads = Heads(stored, start - source * stored, start - ours.start, stop - start)
            yield (
                ShelfSpec(self.identity, Shard(index, source, shards), band_bytes),
                CopyPlan(group.band_tensors(), heads, band_bytes),
            )


class Availability:
    """What a survey found of one request, in the terms of one layout."""

    def __init__(self, layout: Layout, present: Mapping[Shard, Flags], pages: int) -> None:
        self._layout = layout
        self._pages = pages
        self.by_shards = [
            {
                shards: flags
                for shards, flags in whole_pages(present, spec.shard).items()
                if shards == group.shards or (group.has_heads and not group.kv_heads % shards)
            }
            for group, spec in zip(layout.groups, layout.specs, strict=True)
        ]
        self._found = [any_of(flags.values(), pages) for flags in self.by_shards]

    def present(self) -> Sequence[bool]:
        flags = reduce(np.logical_and, self._found)
        return (True,) * self._pages if leading_true(flags) == self._pages else tuple(flags.tolist())

    def prefixes(self) -> Sequence[int]:
        """Every length, in pages, that is usable in all groups. Ascending."""
        layout = self._layout
        found = self._found
        if layout.keeps_every_page:
            return range(1, min(map(leading_true, found)) + 1)
        lengths = np.arange(1, self._pages + 1)
        usable = np.ones(self._pages, np.bool_)
        for group, flags in zip(layout.groups, found, strict=True):
            missing_before = np.concatenate([[0], np.cumsum(~flags)])
            usable &= (
                missing_before[lengths]
                == missing_before[group.first_page(lengths * layout.page_tokens, layout.page_tokens)]
            )
        return tuple(lengths[usable].tolist())

    def legs(self, hashes: list[bytes], slots: Sequence[Integers], pages: int) -> list[Leg]:
        """The legs of a usable prefix. A page comes in this rank's own sharding where it can."""
        layout = self._layout
        legs = []
        for index, first_page in enumerate(layout.first_pages(pages * layout.page_tokens)):
            chosen = np.zeros(self._pages, np.int64)
            own = layout.groups[index].shards
            for shards in sorted(self.by_shards[index], key=lambda shards: (shards == own, shards)):
                chosen[self.by_shards[index][shards]] = shards
            for start, stop in runs(chosen[first_page:pages], 0):
                run = range(first_page + start, first_page + stop)
                legs += layout.legs(index, int(chosen[run.start]), run, lambda _: hashes, slots[index])
        return legs


def _in_group(index: int, fields: dict[str, str]) -> dict[str, str]:
    return {f"group {index} {name}": value for name, value in fields.items()}
