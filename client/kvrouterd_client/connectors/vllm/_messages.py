"""What the scheduler and its workers tell each other. vLLM pickles these."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrouterd_client import Cache, Client, Group
from kvrouterd_client.connectors._core_namespace import Namespace


@dataclass(frozen=True, kw_only=True)
class GroupShape:
    """One of vLLM's cache groups, as the ranks of one pipeline stage hold it."""

    stage: int
    group: int
    role: str = ""
    """For HiSparse: the layers of this role alone. It names the cache, as the two engines' groups differ."""
    page_tokens: int
    layers: Sequence[tuple[tuple[int, ...], Any]]
    """Each layer's page shape and dtype."""
    ranks: int = 1
    ranks_per_pool: int = 1
    """So many neighbouring ranks have the same memory, and only the first of them moves its pages."""
    head_axis: int | None = None
    kv_heads: int | None = None
    is_state: bool = False
    """A page is the state after its last token, as in Mamba, and not the KV of each token."""
    kv_format: Mapping[str, str] = field(default_factory=dict)

    def register(self, client: Client, namespace: Namespace, tensors: Sequence[Any], rank: int) -> Cache:
        """A cache for each group, since page sizes differ. No window: vLLM says which pages it needs."""
        return namespace.with_format(**self.kv_format, stage=self.stage, group=self._name).register(
            client,
            shard=(rank // self.ranks_per_pool, self.ranks // self.ranks_per_pool),
            page_tokens=self.page_tokens,
            groups=[Group(list(tensors), head_axis=self.head_axis, kv_heads=self.kv_heads)],
        )

    def handoff_id(self, handoff: str) -> str:
        return f"{handoff}/{self.stage}/{self._name}"

    @property
    def _name(self) -> str | int:
        return self.role or self.group


@dataclass(frozen=True)
class Pages:
    """Some of a request's pages in one group, and the blocks that hold them."""

    hashes: list[bytes]
    blocks: list[int]


@dataclass(frozen=True)
class HandoffPages:
    """The last pages of a group that a handoff has: all of its `tokens` from `first_page` on."""

    tokens: int
    first_page: int
    blocks: list[int]


@dataclass(frozen=True)
class Job:
    """A transfer for every worker. With a `handoff` id it is an offer or a take, and has `HandoffPages`."""

    groups: Mapping[int, Any]
    handoff: str | None = None
    hint: str | None = None
    layerwise: bool = False
    trace_headers: Mapping[str, str] | None = None


@dataclass
class Step:
    namespace: Namespace
    loads: dict[str, Job] = field(default_factory=dict)
    """By request."""
    saves: dict[int, Job] = field(default_factory=dict)
    """By number. Their blocks are pinned until every worker has reported the number."""


@dataclass
class Report:
    ended_saves: Counter[int] = field(default_factory=Counter)
    failed_loads: set[str] = field(default_factory=set)
    backpressure: bool = False

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.ended_saves + other.ended_saves,
            self.failed_loads | other.failed_loads,
            self.backpressure or other.backpressure,
        )
