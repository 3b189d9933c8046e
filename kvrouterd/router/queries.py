"""Answers the three questions that a router is asked, over either kind of directory."""

import json
import time
import uuid
from collections import defaultdict
from functools import lru_cache

import numpy as np

from kvrouterd.router.directory import Directory
from kvrouterd.router.index import leading_ones, page_runs, set_bits
from kvrouterd.router.roster import Holder, Member, Roster
from kvrouterd.router.scoring import Choice, Held, Scorer, Weights, held_by_node
from kvrouterd_client._identity import EVENT_HASH_FIELD, EVENT_HASH_PARTS, family_of, router_keys
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import (
    MAX_HASH_BYTES,
    MAX_IDENTITY_BYTES,
    MAX_REQUEST_PAGES,
    MIN_HASH_BYTES,
    split_hashes,
    unpack_digests,
)

_ENGINE = common_pb2.TIER_ENGINE


class Queries:
    def __init__(self, directory: Directory, weights: Weights) -> None:
        self._directory, self._scorer = directory, Scorer(weights)

    async def locate(self, query: router_pb2.Query) -> router_pb2.Holdings:
        keys = unpack_digests(query.keys)
        if len(keys) > MAX_REQUEST_PAGES:
            raise ValueError(f"{len(keys)} keys exceed the limit of {MAX_REQUEST_PAGES} for one query")
        matches, roster = await self._directory.match(keys), await self._directory.roster()
        parts, holders = [], roster.holders
        for number, pages in matches.items():
            if (holder := holders.get(number)) and holder.tier != _ENGINE:
                if holder.last_located[0] != pages:
                    holder.last_located = pages, _holding_bytes(holder, pages)
                parts.append(holder.last_located[1])
        answer = router_pb2.Holdings.FromString(b"".join(parts))
        if not answer.holdings:
            for namespace, identity in list(roster.namespaces_of(query.family)):
                if EVENT_HASH_FIELD not in identity:
                    found = await self._directory.match(router_keys(query.probes[:2], namespace))
                    if found.keys() & roster.holders.keys():
                        answer.rival.fields.update(identity)
                        break
        return answer

    async def match(self, prompt: router_pb2.Prompt) -> router_pb2.Prefixes:
        _, held = await self._held(prompt, _hashes(prompt.hashes))
        addresses_by_pages, fetchable = defaultdict(list), 0
        for member, pages in held.items():
            addresses_by_pages[pages].append(member.address)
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

    async def route(self, prompt: router_pb2.Prompt) -> router_pb2.Decision:
        hashes = _hashes(prompt.hashes)
        roster, held = await self._held(prompt, hashes)
        if prompt.candidates:
            candidates = [
                roster.members[address] for address in prompt.candidates if address in roster.members
            ]
        else:
            candidates = [
                member for member in roster.members.values() if member.node.engine_model in ("", prompt.model)
            ]
            candidates = [member for member in candidates if member.node.engine_url] or candidates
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
        self, prompt: router_pb2.Prompt, hashes: list[bytes]
    ) -> tuple[Roster, dict[Member, Held]]:
        """A gateway knows no layout, so every namespace of the model counts."""
        if not prompt.model:
            raise ValueError("a prompt must name its model")
        if len(prompt.model) + len(prompt.tenant) > MAX_IDENTITY_BYTES:
            raise ValueError(f"model and tenant together exceed {MAX_IDENTITY_BYTES} characters")
        roster, held = await self._directory.roster(), dict[Member, Held]()
        family = _family(prompt.model, prompt.tenant)
        for namespace, identity in list(roster.namespaces_of(family)):
            part = EVENT_HASH_PARTS.get(identity.get(EVENT_HASH_FIELD, ""))
            keys = router_keys([page_hash[part] for page_hash in hashes] if part else hashes, namespace)
            held_by_node(roster, await self._directory.match(keys), held)
        return roster, held


def _hashes(message: common_pb2.PageHashes) -> list[bytes]:
    """Faster than `split_hashes` on the usual prompt. A repeated hash does no harm here."""
    length, joined = message.hash_bytes, message.joined
    if not MIN_HASH_BYTES <= length <= MAX_HASH_BYTES or len(joined) % length or len(joined) > 1 << 20:
        return split_hashes(message)  # It names what is wrong.
    hashes: list[bytes] = np.frombuffer(joined, f"V{length}").tolist()
    return hashes


@lru_cache(maxsize=256)
def _family(model: str, tenant: str) -> bytes:
    return family_of({"model": model, "tenant": tenant, "domain": "target"})


def _holding_bytes(holder: Holder, pages: int) -> bytes:
    """A Holdings message of one entry. Joined, such messages read as one."""
    message = router_pb2.Holdings()
    message.holdings.add(
        node=holder.member.node, shard=holder.shard.to_message(), tier=holder.tier, runs=page_runs(pages)
    )
    return message.SerializeToString()


def _hint_json(choice: Choice, hashes: list[bytes]) -> str:
    """Dynamo's `kv.fetch` envelope. Its block hashes are the low 64 bits, as in vLLM's events."""
    if not choice.source:
        return ""
    pages = reversed(set_bits.__wrapped__(choice.source_pages))
    payload = {
        "source_control_endpoint": f"tcp://{choice.source.address}",
        "block_hashes": [int.from_bytes(hashes[page][-8:], "big") for page in pages],
    }
    action = {"action_id": "fetch", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
    return json.dumps({"protocol_version": "0.1", "message_id": uuid.uuid4().hex, "actions": [action]})
