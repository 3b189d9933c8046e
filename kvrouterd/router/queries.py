"""Answers the three questions that a router is asked, over either kind of directory."""

import time
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvrouterd.router.directory import Directory
from kvrouterd.router.holdings import by_member, holdings_of
from kvrouterd.router.matches import Matches, page_runs, set_bits
from kvrouterd.router.prefixes import prefixes_of
from kvrouterd.router.roster import Holder, Roster
from kvrouterd.router.scoring import WEIGHED_TOKENS, Choice, Scorer
from kvrouterd.serving.hints import write_hint
from kvrouterd.serving.weights import Weights
from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import (
    EVENT_HASH_FIELD,
    EVENT_HASH_PARTS,
    padded,
    router_keys,
)
from kvrouterd_client._protocol.wire import (
    MAX_IDENTITY_BYTES,
    MAX_REQUEST_PAGES,
    Bytes,
    Digests,
    count_hashes,
    unpack_digests,
)

# Up to here, an object for each hash costs less than numpy's calls.
_FEW_HASHES = 1024
_ENGINE = common_pb2.TIER_ENGINE
_KIND_OF_PROMPT = attrgetter("model", "tenant", "page_tokens", "hashes.hash_bytes", "event_hashes.hash_bytes")


class _Found(NamedTuple):
    """One prompt's matches in one namespace."""

    identity: dict[str, str]
    matches: Matches


class Queries:
    """Each call takes a batch, since the directory answers many keys for little more than a few.

    The answers are serialized Holdings, Prefixes and Decision messages. Large ones are joined from parts.
    """

    def __init__(self, directory: Directory, weights: Weights) -> None:
        self._directory, self._scorer = directory, Scorer(weights)

    async def locate(self, queries: Sequence[router_pb2.Query]) -> list[bytes]:
        keys = [unpack_digests(query.keys) for query in queries]
        if (most := max(map(len, keys))) > MAX_REQUEST_PAGES:
            raise ValueError(f"{most} keys exceed the limit of {MAX_REQUEST_PAGES} for one query")
        found = await self._directory.match(np.concatenate(keys) if keys[1:] else keys[0], map(len, keys))
        roster = await self._directory.roster()
        answers = [_located(roster, matches) for matches in found]
        for number, query in enumerate(queries):
            if not answers[number] and (rival := await self._rival(roster, query)):
                answers[number] = router_pb2.Holdings(rival={"fields": rival}).SerializeToString()
        return answers

    async def match(self, prompts: Sequence[router_pb2.Prompt]) -> list[bytes]:
        roster = await self._directory.roster()
        return [
            prefixes_of(roster, holdings_of(roster, [each.matches for each in found]))
            for found in await self._find(roster, prompts)
        ]

    async def route(self, prompts: Sequence[router_pb2.Prompt]) -> list[bytes]:
        roster = await self._directory.roster()
        found = await self._find(roster, prompts)
        return [
            self._decide(roster, prompt, each).SerializeToString()
            for prompt, each in zip(prompts, found, strict=True)
        ]

    async def _rival(self, roster: Roster, query: router_pb2.Query) -> dict[str, str] | None:
        for namespace, identity in roster.namespaces_of(query.family):
            if EVENT_HASH_FIELD not in identity:
                keys = router_keys(padded(query.probes[:2]), namespace)
                (found,) = await self._directory.match(keys, [len(keys)])
                if not roster.holders.keys().isdisjoint(found.holders.tolist()):
                    return identity
        return None

    def _decide(self, roster: Roster, prompt: router_pb2.Prompt, found: list[_Found]) -> router_pb2.Decision:
        if prompt.candidates:
            candidates = [
                roster.members[address] for address in prompt.candidates if address in roster.members
            ]
        else:
            candidates = roster.serving(prompt.model)
        candidates = [member for member in candidates if not member.engines_are_down]
        if not candidates:
            return router_pb2.Decision()
        held = by_member(roster, holdings_of(roster, [each.matches for each in found]))
        choice = self._scorer.choose(
            candidates, held, time.monotonic(), prompt.page_tokens or _page_tokens(found)
        )
        return router_pb2.Decision(
            node=choice.member.address,
            engine_url=choice.member.node.engine_url,
            prefix_pages=choice.prefix_pages,
            cached_pages=choice.cached_pages,
            hint_json=_hint_json(choice, prompt.hashes),
        )

    async def _find(self, roster: Roster, prompts: Sequence[router_pb2.Prompt]) -> list[list[_Found]]:
        """A gateway knows no layout, so every namespace of the model counts."""
        answers = []
        for (model, tenant, page_tokens, hash_bytes, event_hash_bytes), run in groupby(
            prompts, _KIND_OF_PROMPT
        ):
            _check_names(model, tenant)
            alike = list(run)
            hashes, lengths = _stacked([prompt.hashes.joined for prompt in alike], hash_bytes)
            event_hashes = hashes
            if event_hash_bytes or any(prompt.event_hashes.joined for prompt in alike):
                joined = [prompt.event_hashes.joined for prompt in alike]
                event_hashes, event_lengths = _stacked(joined, event_hash_bytes)
                if event_lengths != lengths:
                    raise ValueError("a prompt's event_hashes must be as many as its hashes")
            found: list[list[_Found]] = [[] for _ in alike]
            for namespace, identity in roster.namespaces_for(model, tenant, page_tokens):
                asked = hashes
                if EVENT_HASH_FIELD in identity:
                    asked = event_hashes[:, EVENT_HASH_PARTS.get(identity[EVENT_HASH_FIELD], slice(None))]
                matches = await self._directory.match(_keys(asked, namespace), lengths)
                for of_prompt, each in zip(found, matches, strict=True):
                    of_prompt.append(_Found(identity, each))
            answers += found
        return answers


def _stacked(joined: list[bytes], hash_bytes: int) -> tuple[Bytes, list[int]]:
    """The hashes of several prompts, a row each, and how many each prompt has."""
    lengths = [count_hashes(each, hash_bytes) for each in joined]
    return np.frombuffer(b"".join(joined), np.uint8).reshape(-1, hash_bytes), lengths


def _keys(hashes: Bytes, namespace: bytes) -> Digests:
    if kernel.INSTRUCTION_SETS and len(hashes) <= _FEW_HASHES:
        listed = np.ascontiguousarray(hashes).view(f"V{hashes.shape[1]}").ravel().tolist()
        return np.frombuffer(kernel.extension.router_keys(listed, namespace), np.uint64)
    return router_keys(hashes, namespace)


def _page_tokens(found: list[_Found]) -> int:
    """The page size of a prompt that names none: that of a namespace with its pages, or else of any."""
    for identity, _ in sorted(found, key=lambda each: not len(each.matches.holders)):
        given = identity.get("page_tokens", "")
        if given.isdecimal() and len(given) < 10 and int(given):
            return int(given)
    return WEIGHED_TOKENS


def _located(roster: Roster, matches: Matches) -> bytes:
    parts, holders = [], roster.holders
    for number, runs in zip(matches.holders.tolist(), page_runs(matches.rows, matches.cuts), strict=True):
        if (holder := holders.get(number)) and holder.tier != _ENGINE:
            if holder.last_located[0] != runs:
                holder.last_located = runs, _holding_bytes(holder, runs)
            parts.append(holder.last_located[1])
    return b"".join(parts)


def _check_names(model: str, tenant: str) -> None:
    if not model:
        raise ValueError("a prompt must name its model")
    if len(model) + len(tenant) > MAX_IDENTITY_BYTES:
        raise ValueError(f"model and tenant together exceed {MAX_IDENTITY_BYTES} characters")


def _holding_bytes(holder: Holder, runs: tuple[int, ...]) -> bytes:
    """A Holdings message of one entry. Joined, such messages read as one."""
    message = router_pb2.Holdings()
    message.holdings.add(
        node=holder.member.node, shard=holder.shard.to_message(), tier=holder.tier, runs=runs
    )
    return message.SerializeToString()


def _hint_json(choice: Choice, hashes: common_pb2.PageHashes) -> str:
    if not choice.source:
        return ""
    joined, length = hashes.joined, hashes.hash_bytes
    pages = set_bits(choice.source_pages)
    return write_hint(choice.source.address, (joined[page * length : (page + 1) * length] for page in pages))
