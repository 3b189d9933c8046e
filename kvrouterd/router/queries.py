"""Answers the three questions that a router is asked, over either kind of directory."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

import numpy as np

from kvrouterd.router.directory import Directory
from kvrouterd.router.index import Matches, leading_ones, page_runs, set_bits
from kvrouterd.router.roster import Holder, Member, Roster
from kvrouterd.router.scoring import Choice, Held, Scorer, Weights, held_by_node
from kvrouterd.serving.hints import write_hint
from kvrouterd_client._identity import EVENT_HASH_FIELD, EVENT_HASH_PARTS, family_of, router_keys
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import (
    MAX_HASH_BYTES,
    MAX_IDENTITY_BYTES,
    MAX_REQUEST_PAGES,
    MIN_HASH_BYTES,
    Digests,
    split_hashes,
    unpack_digests,
)

_ENGINE = common_pb2.TIER_ENGINE
_ADDRESS = attrgetter("address")


class Queries:
    """Each call takes a batch, since the directory answers many keys for little more than a few."""

    def __init__(self, directory: Directory, weights: Weights) -> None:
        self._directory, self._scorer = directory, Scorer(weights)

    async def locate(self, queries: Sequence[router_pb2.Query]) -> list[router_pb2.Holdings]:
        keys = [unpack_digests(query.keys) for query in queries]
        if (most := max(map(len, keys))) > MAX_REQUEST_PAGES:
            raise ValueError(f"{most} keys exceed the limit of {MAX_REQUEST_PAGES} for one query")
        found, roster = await self._directory.match(*keys), await self._directory.roster()
        answers = [_holdings(roster, matches) for matches in found]
        for query, answer in zip(queries, answers, strict=True):
            if not answer.holdings and (rival := await self._rival(roster, query)):
                answer.rival.fields.update(rival)
        return answers

    async def match(self, prompts: Sequence[router_pb2.Prompt]) -> list[router_pb2.Prefixes]:
        return [_prefixes(held) for _, held in await self._held(await self._directory.roster(), prompts)]

    async def route(self, prompts: Sequence[router_pb2.Prompt]) -> list[router_pb2.Decision]:
        found = await self._held(roster := await self._directory.roster(), prompts)
        return [self._decide(roster, prompt, *each) for prompt, each in zip(prompts, found, strict=True)]

    async def _rival(self, roster: Roster, query: router_pb2.Query) -> dict[str, str] | None:
        for namespace, identity in list(roster.namespaces_of(query.family)):
            if EVENT_HASH_FIELD not in identity:
                (found,) = await self._directory.match(router_keys(query.probes[:2], namespace))
                if found.keys() & roster.holders.keys():
                    return identity
        return None

    def _decide(
        self, roster: Roster, prompt: router_pb2.Prompt, hashes: list[bytes], held: dict[Member, Held]
    ) -> router_pb2.Decision:
        if prompt.candidates:
            candidates = [
                roster.members[address] for address in prompt.candidates if address in roster.members
            ]
        else:
            candidates = roster.serving(prompt.model)
        if not candidates:
            return router_pb2.Decision()
        choice = self._scorer.choose(candidates, held, time.monotonic())
        return router_pb2.Decision(
            node=choice.member.address,
            engine_url=choice.member.node.engine_url,
            prefix_pages=choice.prefix_pages,
            cached_pages=choice.cached_pages,
            hint_json=_hint_json(choice, hashes),
        )

    async def _held(
        self, roster: Roster, prompts: Sequence[router_pb2.Prompt]
    ) -> list[tuple[list[bytes], dict[Member, Held]]]:
        """Each prompt's hashes and holders. A gateway knows no layout, so all of a model's count."""
        answers: list[tuple[list[bytes], dict[Member, Held]]] = []
        asked: list[tuple[Digests, dict[Member, Held]]] = []
        asked_keys = 0

        async def ask() -> None:
            found = await self._directory.match(*(keys for keys, _ in asked))
            for matches, (_, held) in zip(found, asked, strict=True):
                held_by_node(roster, matches, held)
            asked.clear()

        for prompt in prompts:
            answers.append((hashes := _hashes(prompt.hashes), {}))
            for namespace, identity in list(roster.namespaces_of(_family(prompt.model, prompt.tenant))):
                part = EVENT_HASH_PARTS.get(identity.get(EVENT_HASH_FIELD, ""))
                keys = router_keys([page_hash[part] for page_hash in hashes] if part else hashes, namespace)
                asked.append((keys, answers[-1][1]))
                if (asked_keys := asked_keys + len(keys)) >= MAX_REQUEST_PAGES:
                    asked_keys = 0
                    await ask()
        if asked:
            await ask()
        return answers


def _holdings(roster: Roster, matches: Matches) -> router_pb2.Holdings:
    parts, holders = [], roster.holders
    for number, pages in matches.items():
        if (holder := holders.get(number)) and holder.tier != _ENGINE:
            if holder.last_located[0] != pages:
                holder.last_located = pages, _holding_bytes(holder, pages)
            parts.append(holder.last_located[1])
    return router_pb2.Holdings.FromString(b"".join(parts))


def _prefixes(held: dict[Member, Held]) -> router_pb2.Prefixes:
    addresses_by_pages, fetchable = defaultdict[Held, list[str]](list), 0
    # Most nodes have only a shared first page or two, and come in a row.
    for pages, run in groupby(held, held.__getitem__):
        addresses_by_pages[pages] += map(_ADDRESS, run)
    answer = router_pb2.Prefixes()
    for (engine, pools, memory, gpu), addresses in addresses_by_pages.items():
        fetchable |= pools
        answer.prefixes.add(
            nodes=addresses,
            engine_pages=leading_ones(engine),
            gpu_pages=leading_ones(gpu),
            host_pages=leading_ones(memory),
            disk_pages=leading_ones(pools),
            held_pages=(engine | pools).bit_count(),
        )
    answer.fleet_pages = leading_ones(fetchable)
    return answer


def _hashes(message: common_pb2.PageHashes) -> list[bytes]:
    """Faster than `split_hashes` on the usual prompt. A repeated hash does no harm here."""
    length, joined = message.hash_bytes, message.joined
    if not MIN_HASH_BYTES <= length <= MAX_HASH_BYTES or len(joined) % length or len(joined) > 1 << 20:
        return split_hashes(message)  # It names what is wrong.
    hashes: list[bytes] = np.frombuffer(joined, f"V{length}").tolist()
    return hashes


@lru_cache(maxsize=256)
def _family(model: str, tenant: str) -> bytes:
    if not model:
        raise ValueError("a prompt must name its model")
    if len(model) + len(tenant) > MAX_IDENTITY_BYTES:
        raise ValueError(f"model and tenant together exceed {MAX_IDENTITY_BYTES} characters")
    return family_of({"model": model, "tenant": tenant, "domain": "target"})


def _holding_bytes(holder: Holder, pages: int) -> bytes:
    """A Holdings message of one entry. Joined, such messages read as one."""
    message = router_pb2.Holdings()
    message.holdings.add(
        node=holder.member.node, shard=holder.shard.to_message(), tier=holder.tier, runs=page_runs(pages)
    )
    return message.SerializeToString()


def _hint_json(choice: Choice, hashes: list[bytes]) -> str:
    pages = reversed(set_bits.__wrapped__(choice.source_pages))
    return write_hint(choice.source.address, map(hashes.__getitem__, pages)) if choice.source else ""
