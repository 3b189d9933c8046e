"""Answers the three questions that a router is asked, over either kind of directory."""

import json
import time
import uuid
from collections import defaultdict

from kvrouterd.router.directory import Directory
from kvrouterd.router.index import leading_ones, page_runs, set_bits
from kvrouterd.router.roster import Member, Roster
from kvrouterd.router.scoring import Choice, Held, Scorer, Weights, held_by_node
from kvrouterd_client._identity import EVENT_HASH_FIELD, EVENT_HASH_PARTS, family_of, router_keys
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import MAX_REQUEST_PAGES, split_hashes, unpack_digests


class Queries:
    def __init__(self, directory: Directory, weights: Weights) -> None:
        self._directory, self._scorer = directory, Scorer(weights)

    async def locate(self, query: router_pb2.Query) -> router_pb2.Holdings:
        keys = unpack_digests(query.keys)
        if len(keys) > MAX_REQUEST_PAGES:
            raise ValueError(f"{len(keys)} keys exceed the limit of {MAX_REQUEST_PAGES} for one query")
        matches, roster = await self._directory.match(keys), await self._directory.roster()
        answer = router_pb2.Holdings()
        for number, pages in matches.items():
            if (holder := roster.holders.get(number)) and holder.tier != common_pb2.TIER_ENGINE:
                answer.holdings.add(
                    node=holder.member.node,
                    shard=holder.shard.to_message(),
                    tier=holder.tier,
                    runs=page_runs(pages),
                )
        if not answer.holdings:
            for namespace, identity in list(roster.namespaces_of(query.family)):
                if EVENT_HASH_FIELD not in identity:
                    found = await self._directory.match(router_keys(query.probes[:2], namespace))
                    if found.keys() & roster.holders.keys():
                        answer.rival.fields.update(identity)
                        break
        return answer

    async def match(self, prompt: router_pb2.Prompt) -> router_pb2.Prefixes:
        _, held = await self._held(prompt, split_hashes(prompt.hashes))
        addresses_by_pages, fetchable = defaultdict(list), 0
        for member, pages in held.items():
            addresses_by_pages[pages].append(member.address)
        answer = router_pb2.Prefixes()
        for (engine, host), addresses in addresses_by_pages.items():
            fetchable |= host
            answer.prefixes.add(
                nodes=addresses,
                engine_pages=leading_ones(engine),
                host_pages=leading_ones(host),
                held_pages=(engine | host).bit_count(),
            )
        answer.fleet_pages = leading_ones(fetchable)
        return answer

    async def route(self, prompt: router_pb2.Prompt) -> router_pb2.Decision:
        hashes = split_hashes(prompt.hashes)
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
        roster, held = await self._directory.roster(), dict[Member, Held]()
        family = family_of({"model": prompt.model, "tenant": prompt.tenant, "domain": "target"})
        for namespace, identity in list(roster.namespaces_of(family)):
            part = EVENT_HASH_PARTS.get(identity.get(EVENT_HASH_FIELD, ""))
            keys = router_keys([page_hash[part] for page_hash in hashes] if part else hashes, namespace)
            held_by_node(roster, await self._directory.match(keys), held)
        return roster, held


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
