"""Which nodes have which pages of a prompt. It works on sets of nodes, since most have the same few."""

from collections.abc import Iterable, Iterator, Set

from kvrouterd.router.index import Matches, leading_ones
from kvrouterd.router.roster import Cohort, Kind, Member, Roster
from kvrouterd_client._protocol.generated import common_pb2

# One node's pages of a prompt, as bits: in its engine, in any of its pools, in its memory, and on its GPUs.
Held = tuple[int, int, int, int]
NOTHING = (0, 0, 0, 0)
# No node is in two entries.
Holdings = list[tuple[set[Member], Held]]

_COUNTS_AS: dict[int, Held] = {
    common_pb2.TIER_ENGINE: (1, 0, 0, 0),
    common_pb2.TIER_DISK: (0, 1, 0, 0),
    common_pb2.TIER_HOST: (0, 1, 1, 0),
    common_pb2.TIER_GPU: (0, 1, 1, 1),
}


def holdings_of(roster: Roster, by_namespace: Iterable[Matches]) -> tuple[Holdings, dict[int, Holdings]]:
    """The nodes, each with its best engine; and the engines by their number."""
    holdings: Holdings = []
    engines: dict[int, Holdings] = {}
    for matches in by_namespace:
        for members, (tier, group, _), pages in _usable(roster, matches):
            engine, pools, memory, gpu = _COUNTS_AS[tier]
            target = engines.setdefault(group, []) if engine else holdings
            _add(target, set(members), (engine * pages, pools * pages, memory * pages, gpu * pages))
    placed: set[Member] = set()
    entries = [entry for each in engines.values() for entry in each]
    for members, held in sorted(entries, key=lambda entry: -leading_ones(entry[1][0])):
        _add(holdings, members - placed, held)
        placed |= members
    return holdings, engines


def _usable(roster: Roster, matches: Matches) -> Iterator[tuple[Set[Member], Kind, int]]:
    """Nodes, a kind, and pages. A page counts if any one of its groups is whole."""
    sharded: list[tuple[Cohort, int]] = []
    for holders, pages in matches.items():
        for cohort in roster.cohorts(holders):
            if cohort.kind[2] == 1:
                yield cohort.members, cohort.kind, pages
            else:
                sharded.append((cohort, pages))
    # Shards may live on different nodes: each must be somewhere, and a node must have all of its own.
    own: dict[Kind, dict[int, set[Member]]] = {}
    for cohort, _ in sharded:
        own.setdefault(cohort.kind, {}).setdefault(cohort.rank_bits, set()).update(cohort.members)
    for (members, kind, rank_bits, is_whole), pages in sharded:
        if is_whole:
            short = (others for bits, others in own[kind].items() if bits & ~rank_bits)
            yield set(members).difference(*short), kind, pages


def _add(holdings: Holdings, members: set[Member], new: Held) -> None:
    # Newest first: the holders of a page are mostly among those of the page before.
    for index in reversed(range(len(holdings))):
        if not members:
            return
        theirs, old = holdings[index]
        if shared := theirs & members:
            members -= shared
            both = old[0] | new[0], old[1] | new[1], old[2] | new[2], old[3] | new[3]
            if len(shared) == len(theirs):
                holdings[index] = theirs, both
            else:
                theirs -= shared
                holdings.append((shared, both))
    if members:
        holdings.append((members, new))
