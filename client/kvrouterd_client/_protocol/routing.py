"""A router's questions and answers, as the client and the router's JSON present them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrouterd_client._protocol.arguments import integer, text
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.wire import check_hashes, join_hashes


@dataclass(frozen=True, kw_only=True)
class NodePrefix:
    """How much of a prompt one node has."""

    engine_pages: int
    """Leading pages in the engine's own cache. Of several engines, the most."""
    gpu_pages: int
    """Leading pages in the node's GPU pools."""
    host_pages: int
    """Leading pages in those or its host pool."""
    disk_pages: int
    """Leading pages in those or on its disk."""
    held_pages: int
    """Pages in any tier, leading or not."""


@dataclass(frozen=True, kw_only=True)
class Match:
    """Which nodes have a prompt's pages."""

    fleet_pages: int = 0
    """Leading pages that any node could load."""
    nodes: dict[str, NodePrefix] = field(default_factory=dict)
    """By address, every node that has any of the pages."""

    @classmethod
    def from_message(cls, answer: router_pb2.Prefixes) -> "Match":
        nodes = {}
        for each in answer.prefixes:
            prefix = NodePrefix(
                engine_pages=each.engine_pages,
                gpu_pages=each.gpu_pages,
                host_pages=each.host_pages,
                disk_pages=each.disk_pages,
                held_pages=each.held_pages,
            )
            nodes.update(dict.fromkeys(each.nodes, prefix))
        return cls(fleet_pages=answer.fleet_pages, nodes=nodes)


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where a request should go."""

    node: str | None = None
    """The address of the node that should serve the request. None if there is no candidate."""
    engine_url: str | None = None
    prefix_pages: int = 0
    """Leading pages that it need not compute."""
    cached_pages: int = 0
    """Those of them that it need not fetch either."""
    hint: dict[str, Any] | None = None
    """The best source for the rest, as a `kv.fetch` hint in Dynamo's format."""

    @classmethod
    def from_message(cls, answer: router_pb2.Decision) -> "Route":
        return cls(
            node=answer.node or None,
            engine_url=answer.engine_url or None,
            prefix_pages=answer.prefix_pages,
            cached_pages=answer.cached_pages,
            hint=json.loads(answer.hint_json or "null"),
        )


def prompt_message(
    model: str, hashes: Sequence[bytes], tenant: str, candidates: Sequence[str], page_tokens: int = 0
) -> router_pb2.Prompt:
    if not text("model", model):
        raise ValueError("model must not be empty")
    if not isinstance(candidates, list | tuple):
        raise ValueError("candidates must be a list of node addresses")
    if integer("page_tokens", page_tokens, minimum=0) >= 1 << 32:
        raise ValueError("page_tokens must be below 2**32")
    return router_pb2.Prompt(
        model=model,
        tenant=text("tenant", tenant),
        hashes=join_hashes(check_hashes(hashes)),
        candidates=[text("a candidate", candidate) for candidate in candidates],
        page_tokens=int(page_tokens),
    )
