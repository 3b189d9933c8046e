"""Ranks engines by how soon each could start a request, in tokens of prefill. No I/O and no clock."""

from dataclasses import dataclass

from kvrouterd.gateway.engine import Engine

# What loading a token costs, as a share of computing it.
_LOAD_COSTS = {"node": 0.05, "peer": 0.1, "disk": 0.15}
_FIRST_LOAD_TOKENS = 16
# A load's weight stays low, or short chats that share a system prompt would all queue on one engine.
_MAX_LOAD_WEIGHT = 3
# What a running request takes from a new one's prefill.
_REQUEST_TOKENS = 64
# A prompt is new unless some engine has this share of what another lacks.
_NEW_SHARE = 0.25
# An engine is crowded past this many times the others' mean number of requests, and this many more.
_CROWDED_RATIO = 2
_CROWDED_REQUESTS = 8


@dataclass(slots=True)
class Option:
    """One engine, and the prompt's leading tokens that it could get from each place."""

    engine: Engine
    # In its own cache: by its events, and by what it was sent before.
    engine_tokens: int = 0
    affinity_tokens: int = 0
    node_tokens: int = 0
    disk_tokens: int = 0
    peer_tokens: int = 0
    is_sessions: bool = False
    # Set by `rank`: its own work for this request, and that with the wait.
    prefill_tokens: float = 0.0
    cost: float = 0.0

    @property
    def indexed_tokens(self) -> int:
        return max(self.engine_tokens, self.node_tokens, self.disk_tokens, self.peer_tokens)

    @property
    def cached_tokens(self) -> int:
        return max(self.indexed_tokens, self.affinity_tokens)

    @property
    def reason(self) -> str:
        """The nearest place that has most of what it need not compute."""
        places = {
            "engine": self.engine_tokens,
            "node": self.node_tokens,
            "disk": self.disk_tokens,
            "peer": self.peer_tokens,
        }
        for place, tokens in places.items():
            if tokens and 2 * tokens >= self.cached_tokens:
                return place
        return "session" if self.is_sessions else "affinity" if self.affinity_tokens else "load"


def rank(options: list[Option], prompt_tokens: int, cache_weight: float, now_s: float) -> list[Option]:
    """The best first. A request's own work counts `cache_weight` times, since it also delays later ones."""
    crowded = _crowded([each.engine for each in options])
    for option, placement_cost in zip(options, _placement_costs(options, prompt_tokens, now_s), strict=True):
        engine = option.engine
        load_tokens = _load_tokens(option, prompt_tokens)
        computed_tokens = max(0, prompt_tokens - option.cached_tokens)
        option.prefill_tokens = load_tokens + computed_tokens
        weighted_tokens = cache_weight * computed_tokens + min(cache_weight, _MAX_LOAD_WEIGHT) * load_tokens
        if engine in crowded:
            # It gets no extra credit for its cache, or a popular prefix would never be copied.
            weighted_tokens = option.prefill_tokens + (cache_weight - 1) * prompt_tokens
        option.cost = (
            weighted_tokens
            + engine.backlog.tokens(now_s)
            + _REQUEST_TOKENS * _requests(engine)
            + placement_cost
        )
    return sorted(options, key=lambda each: (each.cost, each.engine.chosen_at_s))


def _placement_costs(options: list[Option], prompt_tokens: int, now_s: float) -> list[float]:
    """For what a new prompt pushes out of each cache. Ratios keep this apart from the engines' speed."""
    held = [max(each.engine_tokens, each.affinity_tokens) for each in options]
    new_tokens = prompt_tokens - min(held)
    inflows = [each.engine.backlog.inflow_tokens(now_s) for each in options]
    inflow_tokens = sum(inflows)
    if max(held) - min(held) >= _NEW_SHARE * new_tokens or inflow_tokens < 1:
        return [0.0] * len(options)
    return [new_tokens * len(options) * each / inflow_tokens for each in inflows]


def _requests(engine: Engine) -> int:
    return engine.backlog.requests + engine.other_requests


def _crowded(engines: list[Engine]) -> set[Engine]:
    """A prefill engine holds a request only briefly, so it is compared with its like."""
    crowded = set()
    for is_prefill in (False, True):
        alike = {each: _requests(each) for each in engines if (each.role == "prefill") == is_prefill}
        total = sum(alike.values())
        for engine, requests in alike.items():
            others_mean = (total - requests) / max(1, len(alike) - 1)
            if requests > _CROWDED_RATIO * others_mean + _CROWDED_REQUESTS:
                crowded.add(engine)
    return crowded


def _load_tokens(option: Option, prompt_tokens: int) -> float:
    """What loading the rest of the cached prefix costs, in tokens of prefill."""
    reached = own = min(prompt_tokens, max(option.engine_tokens, option.affinity_tokens))
    work = 0.0
    for place, tokens in (
        ("node", option.node_tokens),
        ("disk", option.disk_tokens),
        ("peer", option.peer_tokens),
    ):
        if tokens > reached:
            work += _LOAD_COSTS[place] * (tokens - reached)
            reached = tokens
    return min(work + _FIRST_LOAD_TOKENS, reached - own)
