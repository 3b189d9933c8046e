"""Which nodes and engines have which pages of a prompt. It works on arrays, since there may be thousands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvrouterd.router.holder_table import (
    DISK,
    ENGINE,
    GPU,
    GROUP,
    HOLDER,
    HOST,
    LAYER,
    LAYERS,
    RANK,
    RANKS,
    SLOT,
)
from kvrouterd.router.matches import Matches, Rows, empty_rows, leading_ones, merge_rows, page_bits
from kvrouterd.router.roster import Member, Roster
from kvrouterd_client._protocol.wire import MAX_SHARDS, Integers

# One node's pages of a prompt, as bits: in its best engine, in any pool, in its memory, and on its GPUs.
Held = tuple[int, int, int, int]
NOTHING = (0, 0, 0, 0)
_GROUP_BITS = 32
_NO_NUMBERS = np.zeros(0, np.int64)


class Holdings(NamedTuple):
    """The pages of one prompt that each node and each engine has, over all namespaces."""

    # As in Matches, for all rows.
    cuts: Integers
    # By layer and then slot: the pages in that layer or an earlier one.
    layers: Rows
    # For each engine with any page: its node's slot, its number on that node, and its pages.
    engine_slots: Integers
    engine_numbers: Integers
    engine_rows: Rows


def holdings_of(roster: Roster, by_namespace: Sequence[Matches]) -> Holdings:
    found = [matches for matches in by_namespace if len(matches.holders)]
    cuts = found[0].cuts if found else np.zeros(1, np.int64)
    if found[1:]:
        cuts = _distinct(np.concatenate([matches.cuts for matches in found]))[0]
    slots = len(roster.slots)
    flat = empty_rows(len(LAYERS) * slots, cuts)
    engines = []
    for matches in found:
        facts, rows = _usable(roster, matches)
        own_cuts = cuts.searchsorted(matches.cuts)
        merge_rows(flat, facts[LAYER] * slots + facts[SLOT], rows, own_cuts)
        if len(chosen := (facts[LAYER] == ENGINE).nonzero()[0]):
            names = facts[SLOT] << _GROUP_BITS | facts[GROUP]
            engines.append((names.take(chosen), rows.take(chosen, 0), own_cuts))
    layers = flat.reshape(len(LAYERS), slots, flat.shape[1])
    for layer in (HOST, DISK, ENGINE):
        layers[layer] |= layers[layer - 1]
    if not engines:
        return Holdings(cuts, layers, _NO_NUMBERS, _NO_NUMBERS, flat[:0])
    names, places = _distinct(np.concatenate([each[0] for each in engines]))
    engine_rows = empty_rows(len(names), cuts)
    for _, rows, own_cuts in engines:
        merge_rows(engine_rows, places[: len(rows)], rows, own_cuts)
        places = places[len(rows) :]
    return Holdings(cuts, layers, names >> _GROUP_BITS, names & ((1 << _GROUP_BITS) - 1), engine_rows)


def by_member(roster: Roster, holdings: Holdings) -> dict[Member, Held]:
    """The nodes with any page. The best engine has the most leading pages, and then the most pages."""
    best: dict[int, int] = {}
    if len(holdings.engine_slots):
        engine_pages = page_bits(holdings.engine_rows, holdings.cuts)
        for slot, pages in zip(holdings.engine_slots.tolist(), engine_pages, strict=True):
            best[slot] = max(best[slot], pages, key=_merit) if slot in best else pages
    slots = holdings.layers[ENGINE].any(axis=1).nonzero()[0].tolist()
    pools = holdings.layers[:ENGINE].take(slots, axis=1)
    bits = page_bits(pools.reshape(-1, pools.shape[2]), holdings.cuts)
    gpu, host, disk = (bits[layer * len(slots) : (layer + 1) * len(slots)] for layer in (GPU, HOST, DISK))
    held = zip([best.get(slot, 0) for slot in slots], disk, host, gpu, strict=True)
    return dict(zip(roster.members_in(slots), held, strict=True))


def _merit(pages: int) -> tuple[int, int]:
    return leading_ones(pages), pages.bit_count()


def _usable(roster: Roster, matches: Matches) -> tuple[Integers, Rows]:
    """The facts of the holders that still report, and their pages that count."""
    facts, rows = roster.holder_table.facts(matches.holders), matches.rows
    if np.count_nonzero(is_known := facts[HOLDER] == matches.holders) < len(rows):
        facts, rows = facts[:, is_known], rows[is_known]
    if np.count_nonzero(facts[RANKS] > 1):
        rows = _whole(facts, rows, np.arange(len(matches.cuts)))
    return facts, rows


def _whole(facts: Integers, rows: Rows, runs: Integers) -> Rows:
    """For each holder, the pages that its node has whole in that layer, group and number of shards.

    Shards may live on different nodes: each must be somewhere, and a node must have all of its own.
    """
    kinds, kind_of = _distinct((facts[RANKS] * len(LAYERS) + facts[LAYER]) << _GROUP_BITS | facts[GROUP])
    in_fleet, ranks_in_fleet = _in_every_rank(kind_of, len(kinds), facts[RANK], rows, runs)
    in_fleet[ranks_in_fleet != (kinds >> _GROUP_BITS) // len(LAYERS)] = 0
    owners, owner_of = _distinct(facts[SLOT] * len(kinds) + kind_of)
    in_node, _ = _in_every_rank(owner_of, len(owners), facts[RANK], rows, runs)
    in_node &= in_fleet.take(owners % len(kinds), 0)
    return in_node.take(owner_of, 0)


def _in_every_rank(
    team_of: Integers, teams: int, rank_of: Integers, rows: Rows, runs: Integers
) -> tuple[Rows, Integers]:
    """For each team of holders: the pages that it has in all of its ranks, and how many ranks those are."""
    parts, part_of = _distinct(team_of * MAX_SHARDS + rank_of)
    held, lacking = empty_rows(len(parts), runs), empty_rows(teams, runs)
    merge_rows(held, part_of, rows, runs)
    merge_rows(lacking, parts // MAX_SHARDS, ~held, runs)
    # Bits past the last run are set too. Merging ignores them.
    return ~lacking, np.bincount(parts // MAX_SHARDS)


def _distinct(numbers: Integers) -> tuple[Integers, Integers]:
    """As `np.unique` with its inverse, in fewer calls."""
    ordered = np.sort(numbers)
    is_first = np.ones(len(ordered), np.bool_)
    is_first[1:] = ordered[1:] != ordered[:-1]
    distinct = ordered[is_first]
    return distinct, distinct.searchsorted(numbers)
